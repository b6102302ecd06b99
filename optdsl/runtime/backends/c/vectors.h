/* Vectors of the processor's own width, for the loops over 8-bit codes. Left to itself, a compiler spends many shuffles
 * on widening and narrowing bytes. Arithmetic is C's own, and the few functions here are all that differs by processor. */

#if defined __AVX512F__
enum { VECTOR = 16 };
#elif defined __AVX2__
enum { VECTOR = 8 };
#else
enum { VECTOR = 4 };
#endif

/* They may lie at any address. A comparison gives Ints, with all bits set in the lanes where it holds. */
typedef float Floats __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));

INLINE Floats floats_of(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitudes(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats filled(float x) { return x - (Floats){0}; }

/* The mask of the first `count` lanes. */
INLINE Ints first_lanes(int count)
{
    static const int32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const Ints *)lanes < count;
}

/* Each processor has these:
 *
 *   load_bytes, store_bytes   Widen bytes to lanes, and narrow lanes to their low bytes.
 *   store_four                Narrows four vectors, whose lanes fit in signed or in unsigned bytes.
 *   rounded                   The nearest whole numbers.
 *   with_signs                Negates the lanes where `like` is below zero. Where that is zero, `x` must be too.
 *   lower, higher             The lesser or the greater of two, lane by lane.
 *   highest, any              The greatest of a vector's lanes, and whether a mask has any set.
 *   roots                     Square roots. */

#if defined __AVX512F__
#include <immintrin.h>

INLINE Ints load_bytes(const uint8_t *at, bool is_signed)
{
    const __m128i bytes = _mm_loadu_si128((const void *)at);
    return (Ints)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

INLINE void store_bytes(uint8_t *at, Ints x) { _mm_storeu_si128((void *)at, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE Ints rounded(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats lower(Floats x, Floats y) { return _mm512_min_ps(x, y); }
INLINE Ints higher(Ints x, Ints y) { return (Ints)_mm512_max_epi32((__m512i)x, (__m512i)y); }
INLINE int32_t highest(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

INLINE Ints with_signs(Ints x, Floats like)
{
    const __mmask16 is_negative = _mm512_cmp_ps_mask(like, (Floats){0}, _CMP_LT_OQ);
    return (Ints)_mm512_mask_sub_epi32((__m512i)x, is_negative, (__m512i){0}, (__m512i)x);
}

/* The divider would take most of a step. One step of Newton's method brings a 14-bit estimate within 0.8 of the last
 * place, which the format's first rounding absorbs. Its error term is relative, since that of a subnormal would vanish. */
INLINE Floats roots(Floats x)
{
    const __mmask16 is_positive = _mm512_cmp_ps_mask(x, (Floats){0}, _CMP_GT_OQ);
    const Floats inverse = _mm512_maskz_rsqrt14_ps(is_positive, x), root = x * inverse;
    return _mm512_fmadd_ps(_mm512_fnmadd_ps(root, inverse, filled(1)), root * 0.5f, root);
}

#elif defined __AVX2__
#include <immintrin.h>

INLINE Ints load_bytes(const uint8_t *at, bool is_signed)
{
    const __m128i bytes = _mm_loadl_epi64((const void *)at);
    return (Ints)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

INLINE void store_bytes(uint8_t *at, Ints x)
{
    const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    _mm_storel_epi64((void *)at, _mm_unpacklo_epi32(low, high));
}

#define STORES_FOUR
INLINE void store_four(uint8_t *at, const Ints *x, bool is_signed)
{
    const __m256i low = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
    const __m256i high = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    const __m256i bytes = is_signed ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    _mm256_storeu_si256((void *)at, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE Ints rounded(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Ints with_signs(Ints x, Floats like) { return (Ints)_mm256_sign_epi32((__m256i)x, (__m256i)like); }
INLINE Floats lower(Floats x, Floats y) { return _mm256_min_ps(x, y); }
INLINE Ints higher(Ints x, Ints y) { return (Ints)_mm256_max_epi32((__m256i)x, (__m256i)y); }

INLINE int32_t highest(Ints x)
{
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Floats roots(Floats x) { return _mm256_sqrt_ps(x); }

#else
INLINE Ints load_bytes(const uint8_t *at, bool is_signed)
{
    const int8_t *small = (const int8_t *)at;
    return is_signed ? (Ints){small[0], small[1], small[2], small[3]} : (Ints){at[0], at[1], at[2], at[3]};
}

INLINE void store_bytes(uint8_t *at, Ints x)
{
    for (int lane = 0; lane < VECTOR; lane++)
        at[lane] = (uint8_t)x[lane];
}

/* Adding 2^23 has the processor round to a whole number, which it leaves in the low bits. */
INLINE Ints rounded(Floats x) { return (Ints)((Words)(x + 0x1p23f) - bits_of(0x1p23f)); }
INLINE Ints with_signs(Ints x, Floats like) { return (x ^ (like < 0)) - (like < 0); }
INLINE Floats lower(Floats x, Floats y) { return (Floats)(((Ints)x & (x < y)) | ((Ints)y & ~(x < y))); }
INLINE Ints higher(Ints x, Ints y) { return (x & (x > y)) | (y & (x <= y)); }
INLINE int32_t highest(Ints x) { return (int32_t)larger(larger(x[0], x[1]), larger(x[2], x[3])); }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Floats roots(Floats x) { return (Floats){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
#endif

#ifndef STORES_FOUR
INLINE void store_four(uint8_t *at, const Ints *x, bool is_signed)
{
#pragma GCC unroll 4
    for (int number = 0; number < 4; number++)
        store_bytes(at + number * VECTOR, x[number]);
}
#endif
