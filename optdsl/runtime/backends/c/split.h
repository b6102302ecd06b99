/* Split weights, as optdsl/runtime/formats/split.py defines them: a 16-bit weight and a 16-bit remainder, which
 * together make a float32. */

typedef struct {
    uint16_t weight;
    int16_t remainder;
} Split;

/* The tests are on 16-bit numbers, of which a vector holds twice as many. */
INLINE bool is_finite_bf16(uint16_t weight) { return (uint16_t)(weight & 0x7f80) != 0x7f80; }

INLINE float joined_bf16(Split parts)
{
    const int16_t finite = -is_finite_bf16(parts.weight);
    const int16_t below_zero = -((uint16_t)(parts.weight << 1) == 0) & parts.remainder >> 15;
    /* Below zero, and on either side of an infinity, the bits don't run on. */
    return float_of(((uint32_t)parts.weight << 16) + (int16_t)(parts.remainder & finite & ~below_zero));
}

INLINE Split split_bf16(float value)
{
    const uint16_t weight = (uint16_t)(bits_of(or_nanf(float_of(bits_of(value) + 0x8000), value)) >> 16);
    /* The weight has none of the low 16 bits, so the difference has the value's. */
    return (Split){weight, (int16_t)((int16_t)bits_of(value) & -is_finite_bf16(weight))};
}

/* What a remainder of 1 is worth beside a float16 weight. */
INLINE float unit_of(float single)
{
    const int32_t exponent = bits_of(single) & INFINITE_BITS;
    return float_of((exponent > 113 << 23 ? exponent : 113 << 23) - (25 << 23));
}

INLINE float joined_f16(Split parts)
{
    const float single = (float)from_f16(parts.weight);
    return parts.remainder ? single + (float)parts.remainder * unit_of(single) : single;
}

INLINE Split split_f16(float value)
{
    const uint16_t weight = nearest_f16(value);
    const float single = (float)from_f16(weight);
    return (Split){weight, (int16_t)(int32_t)(is_finite(single) ? (value - single) / unit_of(single) : 0)};
}
