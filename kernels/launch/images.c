/* The compiled GPU modules. Alone in this file, so that only programs that load them carry them. */
#include "kernels/launch/launch.h"

#include "base/util.h"
#include "kernel_images.h" /* generated: FOR_EACH_IMAGE(X), with X(architecture, "path") */
#include <string.h>

/* The final zero ends the text of a PTX module. */
#define EMBED(architecture, path)                                                                  \
    __asm__(".pushsection .rodata.colld_images, \"a\"\n"                                           \
            ".balign 64\n"                                                                         \
            ".globl kernel_image_" #architecture "\n"                                              \
            ".hidden kernel_image_" #architecture "\n"                                             \
            "kernel_image_" #architecture ":\n"                                                    \
            ".incbin \"" path "\"\n"                                                               \
            ".byte 0\n"                                                                            \
            ".popsection");                                                                        \
    extern const char kernel_image_##architecture[] __attribute__((visibility("hidden")));
FOR_EACH_IMAGE(EMBED)

#define LIST(architecture, path) {#architecture, kernel_image_##architecture},
static const struct image {
    const char *architecture;
    const void *data;
} images[] = {FOR_EACH_IMAGE(LIST){NULL, NULL}};

const void *kernel_image(const char *architecture)
{
    const struct image *image = images;
    while (image->architecture && strcmp(image->architecture, architecture) != 0)
        image++;
    return image->data;
}

const char *kernel_architecture(unsigned module)
{
    return module < ARRAY_SIZE(images) ? images[module].architecture : NULL;
}
