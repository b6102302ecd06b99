/* Number formats and rounding.
 *
 * The build defines STOCHASTIC as 0 or 1.
 * Everything here is free of branches once inlined, so that the loops that use it vectorise. */

#include "operators.h"

enum { INFINITE_BITS = 0x7f800000 };

INLINE bool is_finite(float value) { return (bits_of(value) & INFINITE_BITS) != INFINITE_BITS; }

INLINE real from_bf16(uint16_t stored) { return float_of((uint32_t)stored << 16); }

INLINE real from_f16(uint16_t stored)
{
    const int32_t magnitude = stored & 0x7fff;
    const uint32_t rebias = magnitude >= 0x7c00 ? 224u << 23 : 112u << 23; /* Infinities and NaN keep all ones. */
    const uint32_t normal = ((uint32_t)magnitude << 13) + rebias;
    const uint32_t subnormal = bits_of((float)magnitude * 0x1p-24f);
    return float_of((magnitude < 0x400 ? subnormal : normal) | (uint32_t)(stored & 0x8000) << 16);
}

/* Each to_ function rounds a value for storage. With STOCHASTIC, it uses the random top bits of `noise`. */

/* Rounds a value to bfloat16, which it leaves in the high half of the word. */
INLINE uint32_t nudged_to_bf16(real value, uint32_t noise)
{
    const float single = (float)value;
    const uint32_t bits = bits_of(single);
    const uint32_t nudge = STOCHASTIC ? noise >> 16 : 0x7fff + (bits >> 16 & 1);
    return bits_of(or_nanf(float_of(bits + nudge), single)); /* The sum can carry a NaN's payload into its sign. */
}

INLINE uint16_t to_bf16(real value, uint32_t noise) { return (uint16_t)(nudged_to_bf16(value, noise) >> 16); }

INLINE uint16_t nearest_f16(real value)
{
    const uint32_t bits = bits_of((float)value);
    const int32_t magnitude = bits & 0x7fffffff;
    /* Adding 0.5 has the processor round to a multiple of 2^-24, the spacing of float16's subnormals. */
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < 113 << 23 ? subnormal : normal;
    const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (uint16_t)((magnitude < 143 << 23 ? finite : beyond) | (bits >> 16 & 0x8000));
}

INLINE uint16_t to_f16(real value, uint32_t noise)
{
    if (!STOCHASTIC)
        return nearest_f16(value);
    const uint32_t bits = bits_of((float)value);
    const int32_t magnitude = bits & 0x7fffffff, largest = (int32_t)bits_of(65504.0f);
    /* Lifted by the least normal number, a subnormal has its last place where normal numbers have theirs. */
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0x1p-14f) - (113u << 23);
    const uint32_t fixed = magnitude < 113 << 23 ? subnormal : magnitude - (112u << 23);
    const uint32_t finite = (fixed + (magnitude > largest ? 0x1000 : noise >> 19)) >> 13;
    const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (uint16_t)((magnitude < 143 << 23 ? finite : beyond) | (bits >> 16 & 0x8000));
}

/* The generator of random bits that optdsl/runtime/model/rounding.py defines. */
#define GOLDEN 0x9e3779b9u

INLINE uint32_t mix_bits(uint32_t x, uint32_t key)
{
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15 ^ key) * 0x846ca68bu;
    return x ^ x >> 16;
}

INLINE uint32_t random_key(int64_t stream, uint32_t number, double step)
{
    return mix_bits(mix_bits((uint32_t)stream + GOLDEN * number, 0) ^ (uint32_t)(int64_t)step, 0);
}

INLINE uint32_t random_word(uint32_t index, uint32_t key) { return mix_bits(index + key, key); }

/* An element's word for rounding, from `x = index * GOLDEN + key`. A loop steps `x` along, which spares a product.
 * A slot's noise is the word times the slot's entry in MULTIPLIERS. */
INLINE uint32_t rounding_word(uint32_t x, real grad) { return (x ^ x >> 16) + (bits_of((float)grad) << 9); }

static const uint32_t multipliers[SLOTS] = {MULTIPLIERS};
#define NOISE(word, slot) ((word) * multipliers[slot])

/* These load the slots that are not stored, but computed from an element's index or from its random word. */
INLINE real from_uniform(uint32_t word) { return ((real)(int32_t)(word >> 9) + (real)0.5) * (real)0x1p-23; }
INLINE real from_high(uint32_t index) { return (real)(int32_t)(index >> 12); }
INLINE real from_low(uint32_t index) { return (real)(int32_t)(index & 0xfff); }
INLINE real from_named(uint32_t index) { return (void)index, 1; } /* A kernel sees no row that the gradient lacks. */
