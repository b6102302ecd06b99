/* Split weights, as optdsl/runtime/formats/split.py defines them: a 16-bit weight and a 16-bit remainder, which
 * together make a float32. */

typedef struct {
    uint16_t weight;
    int16_t remainder;
} Split;

INLINE float joined_bf16(Split parts)
{
    const float single = (float)from_bf16(parts.weight);
    const bool applies = is_finite(single) & ((single != 0) | (parts.remainder > 0));
    return float_of(bits_of(single) + (applies ? parts.remainder : 0));
}

INLINE Split split_bf16(float value)
{
    const uint32_t rounded = value != value ? 0x7fc00000 : bits_of(value) + 0x8000;
    /* The weight has none of the low 16 bits, so the difference has the value's. */
    return (Split){(uint16_t)(rounded >> 16), (int16_t)(is_finite(float_of(rounded)) ? bits_of(value) : 0)};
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
