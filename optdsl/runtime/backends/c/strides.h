/* Tensors that don't lie in the order in which a loop walks them. With STRIDED, a tile of such a tensor is copied to
 * a room on the stack and back, so the loop itself stays flat. Without it, all this compiles to nothing. */

enum { PARAM_AXES, GRAD_AXES, INDEX_AXES, MOST_AXES = 64 };

/* A place in a walk: how far along each axis it is, and the offset that this comes to. */
typedef struct {
    const Axis *axes;
    int64_t offset, along[MOST_AXES];
} Cursor;

INLINE void seek(Cursor *cursor, const Axis *axes, int64_t position)
{
    cursor->axes = axes, cursor->offset = cursor->along[0] = 0;
    for (int axis = 0; axes[axis].size; position /= axes[axis++].size)
        cursor->offset += (cursor->along[axis] = position % axes[axis].size) * axes[axis].stride;
}

/* Moves a cursor from anywhere in a run along the innermost axis to the start of the next run. */
INLINE void next_run(Cursor *cursor)
{
    const Axis *axes = cursor->axes;
    for (int axis = 0; axes[axis + 1].size; axis++) {
        cursor->offset += axes[axis + 1].stride - cursor->along[axis] * axes[axis].stride;
        cursor->along[axis] = 0;
        if (++cursor->along[axis + 1] < axes[axis + 1].size)
            return;
    }
}

/* Sets `done`, `run` and `cursor` for each run of the `count` elements from `position`. */
#define EACH_RUN(axes, position, count) \
    Cursor cursor;                      \
    seek(&cursor, axes, position);      \
    for (int done = 0, run; (run = (int)smaller(count - done, axes->size - cursor.along[0])); done += run, next_run(&cursor))

INLINE const Axis *axes_of(const Frame *frame, int slot)
{
    const int64_t start = frame->entry->axes[slot == SLOT_grad ? GRAD_AXES : PARAM_AXES];
    return STRIDED && start && frame->entry->fields[slot] ? frame->axes + start : NULL;
}

/* Whether a tile must be copied to a room, because it is odd, and the loop needs it `padded` to whole pairs. */
INLINE bool needs_padding(const char *tensor, int count, bool padded) { return padded && count % 2 && tensor; }

/* Whether runs lie side by side in memory, and are long enough to repay one call that copies them whole. */
INLINE bool is_one_piece(const Axis *axes) { return axes->stride == 1 && axes->size >= 2 * LANES; }

/* Returns a tile's values side by side: in the tensor if they lie so, or else in `room`. One value has `size` bytes. */
INLINE void *gather(void *room, char *tensor, size_t size, const Axis *axes, int64_t position, int count, bool padded)
{
    if (!axes && needs_padding(tensor, count, padded))
        return memcpy(room, tensor + position * size, count * size);
    if (!axes)
        return (void *)((uintptr_t)tensor + position * size);
    EACH_RUN(axes, position, count) {
        const char *from = tensor + cursor.offset * size;
        if (is_one_piece(axes))
            memcpy((char *)room + done * size, from, run * size);
        else
            for (int64_t i = 0, step = axes->stride * size; i < run; i++)
                memcpy((char *)room + (done + i) * size, from + i * step, size);
    }
    return room;
}

INLINE void scatter(const void *room, char *tensor, size_t size, const Axis *axes, int64_t position, int count, bool padded)
{
    if (!axes && needs_padding(tensor, count, padded))
        memcpy(tensor + position * size, room, count * size);
    if (!axes)
        return;
    EACH_RUN(axes, position, count) {
        char *to = tensor + cursor.offset * size;
        if (is_one_piece(axes))
            memcpy(to, (const char *)room + done * size, run * size);
        else
            for (int64_t i = 0, step = axes->stride * size; i < run; i++)
                memcpy(to + i * step, (const char *)room + (done + i) * size, size);
    }
}

/* The row-major index of a tile's first element in the whole tensor. With STRIDED, `room` gets that of each. */
INLINE uint32_t index_tile(uint32_t *restrict room, const Frame *frame, int64_t position, int count)
{
    static const Axis in_order[] = {{INT64_MAX, 1}, {0, 0}};
    const Entry *entry = frame->entry;
    if (STRIDED && READS_INDEX) {
        const Axis *axes = entry->axes[INDEX_AXES] ? frame->axes + entry->axes[INDEX_AXES] : in_order;
        const uint32_t stride = (uint32_t)axes->stride;
        EACH_RUN(axes, position, count) {
            uint32_t index = (uint32_t)(entry->first_index + cursor.offset);
            for (int i = 0; i < run; i += 2 * LANES, index += 2 * LANES * stride) {
                for (int lane = 0; lane < 2 * LANES; lane++)
                    room[done + i + lane] = index + lane * stride;
                __asm__("");
            }
        }
    }
    return (uint32_t)(entry->first_index + position);
}
