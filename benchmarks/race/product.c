#include "benchmarks/race/product.h"

#include "benchmarks/race/require.h"

#include <dlfcn.h>
#include <stdio.h>

#define SIDE 4096
#define MATRIX_BYTES (sizeof(uint16_t) * SIDE * SIDE)
#define PRODUCTS_IN_A_RUN 4 /* so that waiting for the stream adds about 1% */
#define ELEMENT_BYTE 0x3c   /* twice: about 0.01 */

enum { BLAS_AS_IT_IS = 0, BLAS_BFLOAT16 = 14, BLAS_COMPUTE_FLOAT32 = 68, BLAS_ANY_ALGORITHM = -1 };

struct product {
    const struct race_rank *rank;
    void *handle, *matrices[3];
    int (*multiply)(void *handle, int a_operation, int b_operation, int m, int n, int k,
                    const void *alpha, const void *a, int a_type, int a_side, const void *b,
                    int b_type, int b_side, const void *beta, void *c, int c_type, int c_side,
                    int compute_type, int algorithm);
};

static int product_enqueue(const struct product *product)
{
    const float one = 1, zero = 0;
    return product->multiply(product->handle, BLAS_AS_IT_IS, BLAS_AS_IT_IS, SIDE, SIDE, SIDE, &one,
                             product->matrices[0], BLAS_BFLOAT16, SIDE, product->matrices[1],
                             BLAS_BFLOAT16, SIDE, &zero, product->matrices[2], BLAS_BFLOAT16, SIDE,
                             BLAS_COMPUTE_FLOAT32, BLAS_ANY_ALGORITHM);
}

static void matrices_make(struct product *product)
{
    const struct race_rank *rank = product->rank;
    for (size_t i = 0; i < ARRAY_SIZE(product->matrices); i++) {
        GPU_CALL(rank, memory_alloc, MATRIX_BYTES, &product->matrices[i]);
        GPU_CALL(rank, memory_fill, product->matrices[i], ELEMENT_BYTE, MATRIX_BYTES,
                 rank->second_stream);
    }
}

struct product *product_open(const struct race_rank *rank, char *refusal, size_t size)
{
    static struct product product;
    product.rank = rank;
    int (*create)(void **handle), (*set_stream)(void *handle, void *stream);
    void *library = dlopen(rank->cublas_path, RTLD_LAZY);
    if (!library || !(create = dlsym(library, "cublasCreate_v2")) ||
        !(set_stream = dlsym(library, "cublasSetStream_v2")) ||
        !(product.multiply = dlsym(library, "cublasGemmEx"))) {
        snprintf(refusal, size, "skipped no cuBLAS: %s", dlerror());
        return NULL;
    }
    int status = create(&product.handle);
    if (!status)
        status = set_stream(product.handle, rank->second_stream);
    if (!status) {
        matrices_make(&product);
        status = product_enqueue(&product); /* loads its kernel, while no call is under way */
        GPU_CALL(rank, stream_synchronize, rank->second_stream);
    }
    if (status)
        snprintf(refusal, size, "skipped cuBLAS gives status %d", status);
    return status ? NULL : &product;
}

void product_run(const struct product *product)
{
    for (int i = 0; i < PRODUCTS_IN_A_RUN; i++) {
        int status = product_enqueue(product);
        REQUIRE(!status, "cublasGemmEx gives status %d", status);
    }
    GPU_CALL(product->rank, stream_synchronize, product->rank->second_stream);
}
