#include "tests/fuzz/message.h"

#include "tests/support/check.h"

#include <stdio.h>
#include <string.h>

#define MOST_REPEATS 6

static void write_varint(FILE *wire, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        fputc((uint8_t)value | 0x80, wire);
    fputc((int)value, wire);
}

static void write_text(FILE *wire, struct input *input, const char *usual)
{
    uint8_t choice = input_byte(input);
    if (choice < 160) {
        fputs(usual ? usual : "", wire);
        return;
    }
    for (int left = choice < 240 ? choice - 160 : 4 * input_byte(input); left; left--)
        fputc(choice < 240 ? input_byte(input) : choice, wire);
}

static void write_message(FILE *wire, const ProtobufCMessageDescriptor *type, struct input *input,
                          const struct hint *hints);

// NOLINTNEXTLINE(misc-no-recursion): as deep as the protocol's messages
static void write_field(FILE *wire, const ProtobufCFieldDescriptor *field, struct input *input,
                        const struct hint *hints)
{
    const struct hint *hint = hints;
    while (hint->name && strcmp(hint->name, field->name) != 0)
        hint++;
    bool nested = field->type == PROTOBUF_C_TYPE_MESSAGE;
    if (!nested && field->type != PROTOBUF_C_TYPE_STRING && field->type != PROTOBUF_C_TYPE_BYTES) {
        write_varint(wire, field->id << 3 | PROTOBUF_C_WIRE_TYPE_VARINT);
        write_varint(wire, input_number(input, hint->number));
        return;
    }
    CLEANUP(free_pointer) char *contents = NULL;
    size_t size;
    FILE *inner = open_memstream(&contents, &size);
    CHECK(inner);
    if (nested)
        write_message(inner, field->descriptor, input, hints);
    else
        write_text(inner, input, hint->text);
    fclose(inner);
    write_varint(wire, field->id << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    write_varint(wire, size);
    fwrite(contents, 1, size, wire);
}

// NOLINTNEXTLINE(misc-no-recursion)
static void write_message(FILE *wire, const ProtobufCMessageDescriptor *type, struct input *input,
                          const struct hint *hints)
{
    uint8_t chosen = input_byte(input); /* of a oneof */
    for (unsigned i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        unsigned count = 1;
        if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
            count = i == chosen % type->n_fields;
        else if (field->label == PROTOBUF_C_LABEL_REPEATED)
            count = (input_byte(input) + 1U) % MOST_REPEATS;
        else if (field->type == PROTOBUF_C_TYPE_MESSAGE)
            count = input_byte(input) % 2;
        for (; count; count--)
            write_field(wire, field, input, hints);
    }
}

void *message_invent(const ProtobufCMessageDescriptor *type, struct input *input,
                     const struct hint *hints)
{
    CLEANUP(free_pointer) char *bytes = NULL;
    size_t size;
    FILE *wire = open_memstream(&bytes, &size);
    CHECK(wire);
    write_message(wire, type, input, hints);
    fclose(wire);
    void *message = protobuf_c_message_unpack(type, NULL, size, (const uint8_t *)bytes);
    CHECK(message);
    return message;
}
