/* Sums of short rows. A compiler adds the lanes of each row one after another, where eight rows can share the work. */

#include <immintrin.h>

INLINE __m256 add_neighbours(__m256 a, __m256 b)
{
    return _mm256_add_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
}

/* Returns how many rows it took, which leaves fewer than eight. It reads up to seven values past the last. */
INLINE int sum_rows_by_eights(float *restrict totals, const float *restrict terms, int rows, int width)
{
    const int last = (width - 1) / 8 * 8;
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    const __m256 in_row = _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_set1_epi32(width - last), lanes));
    int done = 0;
    for (; done + 8 <= rows; done += 8, terms += 8 * width) {
        __m256 sums[8];
#pragma GCC unroll 8
        for (int row = 0; row < 8; row++)
            sums[row] = _mm256_and_ps(_mm256_loadu_ps(terms + row * width + last), in_row);
        for (int column = 0; column < last; column += 8)
#pragma GCC unroll 8
            for (int row = 0; row < 8; row++)
                sums[row] = _mm256_add_ps(sums[row], _mm256_loadu_ps(terms + row * width + column));
        const __m256 low = add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
        const __m256 high = add_neighbours(add_neighbours(sums[4], sums[5]), add_neighbours(sums[6], sums[7]));
        const __m256 crossed = _mm256_permute2f128_ps(low, high, 0x21);
        _mm256_storeu_ps(totals + done, _mm256_add_ps(_mm256_blend_ps(low, high, 0xf0), crossed));
    }
    return done;
}
