/* formats.h's functions for a full block, with the same results. Compilers spend many shuffles on widening and
 * narrowing bytes, for which AVX2 has instructions. */

#include <immintrin.h>

#define EACH_VECTOR _Pragma("GCC unroll 8") for (int i = 0; i < BLOCK; i += 8)

INLINE __m256 magnitudes(__m256 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }

INLINE void decode_full(float *restrict values, const uint8_t *restrict codes, float scale)
{
    if (signbit(scale)) {
        EACH_VECTOR {
            const __m256i code = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(codes + i)));
            const __m256 root = _mm256_cvtepi32_ps(code) * (float)(1.0 / 127);
            const __m256 nan = (__m256)_mm256_cmpeq_epi32(code, _mm256_set1_epi32(NOT_FINITE));
            _mm256_storeu_ps(values + i, _mm256_or_ps(root * root * (root * magnitudes(root)) * -scale, nan));
        }
    } else {
        EACH_VECTOR {
            const __m256i code = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(codes + i)));
            const __m256 root = _mm256_cvtepi32_ps(code) * (float)(1.0 / 255);
            _mm256_storeu_ps(values + i, root * root * (root * root) * scale);
        }
    }
}

INLINE uint32_t peak_of_full(const float *values)
{
    /* As signed integers the highest is the largest value, and as unsigned ones the most negative. */
    __m256i above = _mm256_setzero_si256(), below = above;
    EACH_VECTOR {
        const __m256i bits = _mm256_loadu_si256((const void *)(values + i));
        above = _mm256_max_epi32(above, bits), below = _mm256_max_epu32(below, bits);
    }
    __m256i both = _mm256_max_epu32(_mm256_permute2x128_si256(above, below, 0x21), _mm256_blend_epi32(above, below, 0xf0));
    both = _mm256_max_epu32(both, _mm256_shuffle_epi32(both, 0x4e));
    both = _mm256_max_epu32(both, _mm256_shuffle_epi32(both, 0xb1));
    const uint32_t largest = _mm256_cvtsi256_si32(both), highest = _mm256_extract_epi32(both, 4);
    return (largest > (highest & INT32_MAX) ? largest : highest & INT32_MAX) | (uint32_t)(highest > 1u << 31) << 31;
}

/* The codes of 8 values, each in 32 bits. */
INLINE __m256i codes_at(int i, const float *values, float factor, BlockNoise noise, bool has_negative)
{
    const __m256 x = _mm256_loadu_ps(values + i), root = _mm256_sqrt_ps(_mm256_sqrt_ps(has_negative ? magnitudes(x) : x));
    __m256i u = _mm256_set1_epi32(2048);
    if (STOCHASTIC_CODES) {
        const __m256i words = _mm256_loadu_si256((const void *)(noise.words + i));
        u = _mm256_srli_epi32(_mm256_mullo_epi32(words, _mm256_set1_epi32((int32_t)noise.multiplier)), 20);
    }
    const __m256i code = _mm256_srli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(root * factor), u), 12);
    if (has_negative)
        return _mm256_sign_epi32(code, (__m256i)x);
    return _mm256_max_epi32(code, _mm256_min_epi32((__m256i)x, _mm256_set1_epi32(1)));
}

INLINE void encode_full(uint8_t *restrict codes, const float *restrict values, float factor, BlockNoise noise, bool has_negative)
{
#pragma GCC unroll 2
    for (int i = 0; i < BLOCK; i += 32) {
        __m256i wide[4];
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++)
            wide[j] = codes_at(i + 8 * j, values, factor, noise, has_negative);
        const __m256i low = _mm256_packs_epi32(wide[0], wide[1]), high = _mm256_packs_epi32(wide[2], wide[3]);
        const __m256i bytes = has_negative ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
        _mm256_storeu_si256((void *)(codes + i), _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
}
