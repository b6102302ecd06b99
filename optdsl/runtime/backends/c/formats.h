/* How a loop loads and stores a slot, whatever its format. The classes in optdsl/runtime/formats define the formats, and
 * the build lists each slot's in FORMATS.
 *
 * A loop opens a tile of each slot, loads and stores its elements, and closes what it has written. A tile that is strided
 * or in blocks passes through a room on the stack. */

typedef enum { F32, F64, BF16, F16, SPLIT_BF16, SPLIT_F16, BLOCKS, SHORT_BLOCKS } Format;

static const Format formats[SLOTS] = {FORMATS};

#define REALS (REAL_IS_DOUBLE ? F64 : F32)
#define EXTRA_AT(Type, slot, position) SLOT_AT(Type, CODED * (SLOTS + SHAPE_AXES + (slot)), position)

INLINE bool is_split(Format format) { return format == SPLIT_BF16 || format == SPLIT_F16; }
INLINE bool is_in_blocks(Format format) { return format == BLOCKS || format == SHORT_BLOCKS; }
INLINE size_t stored_size(Format format) { return format == F64 ? 8 : format == F32 ? 4 : is_in_blocks(format) ? 1 : 2; }

/* Asks for the memory of `count` of a slot's values, which a loop will come to later. */
INLINE void prefetch_slot(const Frame *frame, int slot, int64_t position, int count)
{
    const size_t size = stored_size(formats[slot]);
    if (STRIDED || SPARSE)
        return;
#pragma GCC unroll 16
    for (size_t line = 0; line < count * size; line += CACHE_LINE) {
        __builtin_prefetch(SLOT_AT(char, slot, position * size + line));
        if (is_split(formats[slot]))
            __builtin_prefetch(EXTRA_AT(char, slot, position * size + line));
    }
}

#include "split.h"
#if HAS_BLOCKS /* Their intrinsics take longer to compile than most kernels do. */
#include "blocks.h"
#include "short_blocks.h"
#endif

typedef union {
    /* Tiles in blocks take turns, since one is decoded while the last is encoded. */
    _Alignas(CACHE_LINE) float singles[2][ROOM];
    double doubles[ROOM];
    uint16_t halves[2][ROOM];
} Room;

/* A tile of a slot, with its values side by side. */
typedef struct {
    Format format;
    void *values;
    int16_t *remainders;
} Opened;

INLINE Opened in_room(Room *room, int slot) { return (Opened){formats[slot], room, (int16_t *)room->halves[1]}; }

/* A loop over pairs takes one element too many of an odd tile, so it is `padded`. `decoded` is what closing the last
 * tile returned, or NULL. */
INLINE Opened open_tile(Room *room, float *decoded, const Frame *frame, int slot, int64_t position, int count,
                        bool padded)
{
    const Axis *axes = axes_of(frame, slot);
    Opened tile = in_room(room, slot);
#if HAS_BLOCKS
    if (is_in_blocks(tile.format)) {
        if (tile.format == BLOCKS && decoded)
            tile.values = decoded;
        else if (frame->entry->fields[slot])
            (tile.format == BLOCKS ? decode_blocks : decode_short_blocks)(tile.values, frame, slot, position, count);
        return tile;
    }
#endif
    tile.values = gather(tile.values, SLOT_AT(char, slot, 0), stored_size(tile.format), axes, position, count, padded);
    if (is_split(tile.format))
        tile.remainders = gather(tile.remainders, EXTRA_AT(char, slot, 0), 2, axes, position, count, padded);
    return tile;
}

/* Writes a tile back. With STOCHASTIC_CODES, the loop has left each element's word for rounding in `words`. It returns
 * the values of the `next` tile if it has decoded them, and otherwise NULL. */
INLINE float *close_tile(Opened tile, Room *room, const Frame *frame, int slot, int64_t position, int count, bool padded,
                         const uint32_t *words, Tile next)
{
    const Axis *axes = axes_of(frame, slot);
#if HAS_BLOCKS
    const CodeNoise noise = {words, multipliers[slot]};
    if (tile.format == BLOCKS && frame->entry->fields[slot]) {
        float *decoded = next.size == count ? room->singles[tile.values == room] : NULL;
        encode_blocks(tile.values, noise, frame, slot, position, count, decoded, position_of(frame, ELEMENT, next));
        return decoded;
    }
    if (tile.format == SHORT_BLOCKS && frame->entry->fields[slot])
        encode_short_blocks(tile.values, noise, frame, slot, position, count);
    if (is_in_blocks(tile.format))
        return NULL;
#endif
    scatter(tile.values, SLOT_AT(char, slot, 0), stored_size(tile.format), axes, position, count, padded);
    if (is_split(tile.format))
        scatter(tile.remainders, EXTRA_AT(char, slot, 0), 2, axes, position, count, padded);
    return NULL;
}

INLINE real load_element(Opened tile, int i)
{
    const uint16_t *halves = tile.values;
    switch (tile.format) {
    case F64: return (real)((const double *)tile.values)[i];
    case BF16: return from_bf16(halves[i]);
    case F16: return from_f16(halves[i]);
    case SPLIT_BF16: return joined_bf16((Split){halves[i], tile.remainders[i]});
    case SPLIT_F16: return joined_f16((Split){halves[i], tile.remainders[i]});
    default: return ((const float *)tile.values)[i];
    }
}

INLINE void store_split(Opened tile, int i, Split parts)
{
    ((uint16_t *)tile.values)[i] = parts.weight, tile.remainders[i] = parts.remainder;
}

INLINE void store_element(Opened tile, int i, real value, uint32_t noise)
{
    switch (tile.format) {
    case F64: ((double *)tile.values)[i] = value; break;
    case BF16: ((uint16_t *)tile.values)[i] = to_bf16(value, noise); break;
    case F16: ((uint16_t *)tile.values)[i] = to_f16(value, noise); break;
    case SPLIT_BF16: store_split(tile, i, split_bf16((float)value)); break;
    case SPLIT_F16: store_split(tile, i, split_f16((float)value)); break;
    default: ((float *)tile.values)[i] = (float)value;
    }
}

/* Where every slot is bfloat16, a loop may take two elements a turn. Each is half of one word, so a shift or a mask
 * widens it, where single elements would have to be shuffled across a vector. */
typedef uint32_t Pair __attribute__((may_alias, aligned(2)));

INLINE real load_half(Opened tile, int turn, int half)
{
    const uint32_t pair = ((const Pair *)tile.values)[turn];
    return float_of(half ? pair & 0xffff0000 : pair << 16);
}

/* Rounds one half of a pair. Half 0 is only returned, and the call for half 1 takes it as `first` and stores both. */
INLINE uint32_t store_half(Opened tile, int turn, int half, uint32_t first, real value, uint32_t noise)
{
    const uint32_t bits = nudged_to_bf16(value, noise);
    return half ? ((Pair *)tile.values)[turn] = (bits & 0xffff0000) | first : bits >> 16;
}
