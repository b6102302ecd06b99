/* Blocks of 8-bit codes, as optdsl/runtime/formats/blocks/codes.py defines them.
 *
 * Every value passes through whole vectors. A block that ends inside one runs on into the next block, which then writes
 * over the excess. Where that would pass the end of a tile, the codes go through the stack. */

#include "vectors.h"

enum { BLOCK = 64, NOT_FINITE = -128 };

/* Runs statements with `i` at each vector of a block. Those of a full block are unrolled. */
#define EACH_VECTOR(size, ...)                                      \
    if (__builtin_constant_p(size)) {                               \
        _Pragma("GCC unroll 16")                                    \
        for (int i = 0; i < (size); i += VECTOR) { __VA_ARGS__; }   \
    } else                                                          \
        for (int i = 0; i < (size); i += VECTOR) { __VA_ARGS__; }

#define FLOATS_AT(values) (*(Floats *)((values) + i))

/* What codes are rounded with. */
typedef struct {
    const uint32_t *words;
    uint32_t multiplier;
} CodeNoise;

INLINE CodeNoise noise_from(CodeNoise noise, int start)
{
    return (CodeNoise){noise.words + STOCHASTIC_CODES * start, noise.multiplier};
}

/* `root` is the code as a share of the highest one. NOT_FINITE sets all bits, which is a NaN. */
INLINE Floats signed_values(Ints code, Floats root, Floats size)
{
    return (Floats)((Ints)(root * root * (root * magnitudes(root)) * size) | (code == NOT_FINITE));
}

INLINE float factor_of(float scale)
{
    return scale == 0 ? 0 : (signbit(scale) ? 127.0f * 4096 : 255.0f * 4096) / sqrtf(sqrtf(fabsf(scale)));
}

/* The codes of values, without their signs, given the square roots of their magnitudes. */
INLINE Ints unsigned_codes(Floats root, Floats factor, CodeNoise noise)
{
    const Words fine = (Words)rounded(roots(root) * factor);
    return (Ints)((STOCHASTIC_CODES ? fine + (*(const Words *)noise.words * noise.multiplier >> 20) : fine + 2048) >> 12);
}

INLINE Ints kept_above_zero(Ints code, Ints is_positive) { return higher(code, is_positive & 1); }

INLINE void decode_block(float *restrict values, const uint8_t *restrict codes, float scale, int size)
{
    if (signbit(scale)) {
        EACH_VECTOR(size,
            const Ints code = load_bytes(codes + i, true);
            FLOATS_AT(values) = signed_values(code, floats_of(code) * (float)(1.0 / 127), filled(-scale)));
    } else {
        EACH_VECTOR(size,
            const Floats root = floats_of(load_bytes(codes + i, false)) * (float)(1.0 / 255);
            FLOATS_AT(values) = root * root * (root * root) * scale);
    }
}

/* Returns a block's largest magnitude, negated if a value is below zero. It also takes the first of each value's two
 * roots, so that the divider works through both passes. */
INLINE float measure_block(float *restrict first_roots, const float *restrict values, int size)
{
    Ints peak = {0};
    Floats least = {0};
    EACH_VECTOR(size,
        const Floats value = (Floats)((Ints)FLOATS_AT(values) & first_lanes(size - i));
        peak = higher(peak, (Ints)magnitudes(value)), least = lower(value, least);
        FLOATS_AT(first_roots) = roots(magnitudes(value)));
    return float_of((uint32_t)highest(peak) | (uint32_t)any(least < 0) << 31);
}

INLINE Ints codes_at(int i, const float *values, const float *first_roots, float factor, CodeNoise noise,
                     bool has_negative)
{
    const Ints code = unsigned_codes(FLOATS_AT(first_roots), filled(factor), noise_from(noise, i));
    return has_negative ? with_signs(code, FLOATS_AT(values)) : kept_above_zero(code, FLOATS_AT(values) > 0);
}

INLINE void encode_block(uint8_t *restrict codes, const float *restrict values, const float *restrict first_roots,
                         float factor, CodeNoise noise, bool has_negative, int size)
{
    int i = 0;
    for (; size == BLOCK && i < BLOCK; i += 4 * VECTOR) {
        Ints four[4];
#pragma GCC unroll 4
        for (int number = 0; number < 4; number++)
            four[number] = codes_at(i + number * VECTOR, values, first_roots, factor, noise, has_negative);
        store_four(codes + i, four, has_negative);
    }
    for (; i < size; i += VECTOR)
        store_bytes(codes + i, codes_at(i, values, first_roots, factor, noise, has_negative));
}

/* A short block's scale is rounded up to a power of 4, of which the highest byte is stored. */
INLINE uint8_t packed(float peak) { return (uint8_t)((bits_of(peak) + 0x7fffff) >> 24); }

INLINE float unpacked(uint32_t stored)
{
    const int32_t size = (int32_t)((stored & 127) << 24 | 0x800000);
    return float_of((uint32_t)(size < INFINITE_BITS ? size : INFINITE_BITS - 1) | stored >> 7 << 31);
}

/* Encodes a block that holds an infinity or a NaN, and returns its scale. It writes nothing past the block. */
static __attribute__((unused, cold)) float encode_not_finite(uint8_t *codes, const float *values, CodeNoise noise,
                                                             int size, bool is_short)
{
    float finite[BLOCK] = {0}, first_roots[BLOCK];
    uint8_t finite_codes[BLOCK];
    for (int i = 0; i < size; i++)
        finite[i] = isfinite(values[i]) ? values[i] : 0;
    const float peak = measure_block(first_roots, finite, size);
    const float scale = -fabsf(is_short ? unpacked(packed(peak)) : peak);
    encode_block(finite_codes, finite, first_roots, factor_of(scale), noise, signbit(peak), size);
    for (int i = 0; i < size; i++)
        codes[i] = isfinite(values[i]) ? finite_codes[i] : (uint8_t)NOT_FINITE;
    return scale;
}

/* Runs statements for each block of a tile, with its number in `block`, its start in `done` and its length in `size`.
 * Each row starts a block. They are compiled apart for full blocks, where `size` is a constant. */
#define EACH_BLOCK(count, ...)                                                                                    \
    for (int64_t width = smaller(count, frame->shape.columns), done = 0, block = 0; done < (count);) {            \
        for (const int64_t size = BLOCK, end = done + width - width % BLOCK; done < end; done += size, block++) { \
            __VA_ARGS__;                                                                                          \
        }                                                                                                         \
        const int size = (int)(width % BLOCK);                                                                    \
        if (size) {                                                                                               \
            __VA_ARGS__;                                                                                          \
            done += size, block++;                                                                                \
        }                                                                                                         \
    }

INLINE float *scales_at(const Frame *frame, int slot, int64_t position)
{
    const int64_t columns = frame->shape.columns;
    return EXTRA_AT(float, slot, position / columns * pieces(columns, BLOCK) + position % columns / BLOCK);
}

/* A tile's codes, where whole vectors of them can be read. */
INLINE const uint8_t *codes_to_read(uint8_t *room, const Frame *frame, int slot, int64_t position, int count)
{
    const uint8_t *stored = SLOT_AT(uint8_t, slot, position);
    return frame->shape.columns % VECTOR ? memcpy(room, stored, count) : stored;
}

static __attribute__((unused)) void decode_blocks(float *values, const Frame *frame, int slot, int64_t position, int count)
{
    uint8_t room[ROOM];
    const uint8_t *codes = codes_to_read(room, frame, slot, position, count);
    const float *scales = scales_at(frame, slot, position);
    EACH_BLOCK(count, decode_block(values + done, codes + done, scales[block], size))
}

/* Encoding waits for the divider, so other work is done beside it. It asks for the memory of the tile at `next`, and if
 * given `next_values`, decodes that tile too, which must then be of the same size. */
static __attribute__((unused)) void encode_blocks(const float *values, CodeNoise noise, const Frame *frame, int slot,
                                                  int64_t position, int count, float *next_values, int64_t next)
{
    _Alignas(CACHE_LINE) float first_roots[ROOM], factors[TILE];
    uint8_t room[ROOM], *stored = SLOT_AT(uint8_t, slot, position);
    uint8_t *codes = frame->shape.columns % VECTOR ? room : stored;
    const uint8_t *next_codes = next_values ? codes_to_read(room, frame, slot, next, count) : NULL;
    float *scales = scales_at(frame, slot, position), *next_scales = scales_at(frame, slot, next);
    int blocks = 0;
    EACH_BLOCK(count,
        prefetch_slot(frame, SLOT_grad, next + done, BLOCK);
        scales[blocks++] = measure_block(first_roots + done, values + done, size);
        if (next_values)
            decode_block(next_values + done, next_codes + done, next_scales[block], size))
#pragma omp simd
    for (int block = 0; block < blocks; block++)
        factors[block] = factor_of(scales[block]);
    EACH_BLOCK(count,
        prefetch_slot(frame, SLOT_param, next + done, BLOCK);
        __builtin_prefetch(SLOT_AT(uint8_t, slot, next + count + done));
        const CodeNoise own = noise_from(noise, done);
        if (!is_finite(scales[block]))
            scales[block] = encode_not_finite(codes + done, values + done, own, size, false);
        else if (signbit(scales[block]))
            encode_block(codes + done, values + done, first_roots + done, factors[block], own, true, size);
        else
            encode_block(codes + done, values + done, first_roots + done, factors[block], own, false, size))
    if (codes != stored)
        memcpy(stored, codes, count);
}
