/* Reads the addresses, fingerprints and checksums of a list of tensors, through DLPack's C exchange interface. */

#include <stdbool.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

enum { ON_THE_HOST = 1 };

/* DLPack 1.x's DLTensor. */
typedef struct {
    char *data;
    int32_t device_type, device_index, rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} Description;

/* Four of CPython's functions, and the exchange table's dltensor_from_py_object_no_sync. The caller holds the GIL. */
typedef struct {
    void *(*item)(void *list, intptr_t index);
    void *(*type)(void *object);
    void (*release)(void *object);
    void (*clear_error)(void);
    int (*describe)(void *tensor, Description *description);
} Readers;

/* Describes one tensor of the list. It fails for anything but a strided tensor. */
static bool described(const Readers *readers, void *tensor, Description *seen)
{
    if (!readers->describe(tensor, seen))
        return true;
    readers->clear_error();
    return false;
}

/* Adds a word to a hash. This is one to one in each argument, so a change of any one word always shows. */
static uint64_t mixed(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

/* `found` gets the addresses and then the fingerprints. Both are 0 for what is not a strided tensor. */
EXPORT void optdsl_read(const Readers *readers, void *list, int64_t count, uint64_t *found)
{
    for (int64_t index = 0; index < count; index++) {
        void *tensor = readers->item(list, index), *type = readers->type(tensor);
        readers->release(type);
        Description seen;
        if (!described(readers, tensor, &seen)) {
            found[index] = found[count + index] = 0;
            continue;
        }
        uint64_t hash = mixed(mixed(0, (uintptr_t)type), (uint64_t)seen.device_type << 32 | (uint32_t)seen.device_index);
        hash = mixed(hash, (uint64_t)seen.rank << 32 | seen.type_lanes << 16 | seen.type_code << 8 | seen.type_bits);
        for (int axis = 0; axis < seen.rank; axis++)
            hash = mixed(mixed(hash, seen.shape[axis]), seen.strides[axis]);
        found[index] = seen.data ? (uintptr_t)seen.data + seen.byte_offset : 0;
        found[count + index] = hash;
    }
}

/* `found` gets the sum of each tensor's words, or INT64_MIN unless it fills one stretch of the host's memory. */
EXPORT void optdsl_add_up(const Readers *readers, void *list, int64_t count, int64_t *found)
{
    for (int64_t index = 0; index < count; index++) {
        Description seen;
        found[index] = INT64_MIN;
        if (!described(readers, readers->item(list, index), &seen) || !seen.data || seen.device_type != ON_THE_HOST)
            continue;
        int64_t size = 1, extent = 1;
        for (int axis = 0; axis < seen.rank; axis++) {
            size *= seen.shape[axis];
            extent += (seen.shape[axis] - 1) * seen.strides[axis];
        }
        if (size != extent)
            continue;
        const void *words = seen.data + seen.byte_offset;
        uint64_t sum = 0;
        if (seen.type_bits == 16)
            for (int64_t word = 0; word < size; word++)
                sum += ((const int16_t *)words)[word];
        else
            for (int64_t word = 0; word < size * seen.type_bits / 32; word++)
                sum += ((const int32_t *)words)[word];
        found[index] = (int64_t)sum;
    }
}
