/* Reads where a list of tensors lie, and how, through DLPack's C exchange interface. Built once, for every spec. */

#include <stdint.h>

/* DLPack 1.x's DLTensor. */
typedef struct {
    char *data;
    int32_t device_type, device_index, rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} Description;

/* CPython's PyList_GetItem, and the exchange table's dltensor_from_py_object_no_sync. The caller holds the GIL. */
typedef struct {
    void *(*item)(void *list, intptr_t index);
    int (*describe)(void *tensor, Description *description);
} Readers;

/* Writes each tensor's address, and as many of the facts as there is room for. Returns the words that all the
 * facts take, or -1 with a Python exception set. */
__attribute__((visibility("default"))) int64_t optdsl_survey(
    const Readers *readers, void *list, int64_t count, int64_t *addresses, int64_t *facts, int64_t room)
{
    int64_t used = 0;
    for (int64_t index = 0; index < count; index++) {
        void *tensor = readers->item(list, index);
        Description found;
        if (!tensor || readers->describe(tensor, &found))
            return -1;
        addresses[index] = found.data ? (int64_t)((uintptr_t)found.data + found.byte_offset) : 0;
        const int64_t words = 2 + 2 * found.rank;
        if (used + words <= room) {
            int64_t *fact = facts + used;
            *fact++ = (int64_t)found.device_type << 32 | (uint32_t)found.device_index;
            *fact++ = (int64_t)found.rank << 32 | found.type_lanes << 16 | found.type_code << 8 | found.type_bits;
            for (int axis = 0; axis < found.rank; axis++) {
                *fact++ = found.shape[axis];
                *fact++ = found.strides[axis];
            }
        }
        used += words;
    }
    return used;
}
