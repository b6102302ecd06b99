/* Sums of short rows. A compiler adds the lanes of each row one after another, where eight rows can share the work.
 * This file uses no intrinsics, whose header takes longer to compile than most kernels do. */

typedef int32_t LaneBits __attribute__((vector_size(sizeof(Lanes))));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (LaneBits){__VA_ARGS__})
#endif

/* Each half of the result has the sums of neighbours in that half of `a`, and then of `b`. */
INLINE Lanes add_neighbours(Lanes a, Lanes b)
{
    return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

/* Sums rows eight at a time, and returns how many it has summed. It reads up to seven values past the last row. */
INLINE int sum_rows_by_eights(float *restrict totals, const float *restrict terms, int rows, int width)
{
    const int last = (width - 1) / 8 * 8;
    const LaneBits in_row = (LaneBits){0, 1, 2, 3, 4, 5, 6, 7} < width - last;
    int done = 0;
    for (; done + 8 <= rows; done += 8, terms += 8 * width) {
        Lanes sums[8];
#pragma GCC unroll 8
        for (int row = 0; row < 8; row++)
            sums[row] = (Lanes)((LaneBits)((const Lanes *)(terms + row * width + last))[0] & in_row);
        for (int column = 0; column < last; column += 8)
#pragma GCC unroll 8
            for (int row = 0; row < 8; row++)
                sums[row] += *(const Lanes *)(terms + row * width + column);
        const Lanes low = add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
        const Lanes high = add_neighbours(add_neighbours(sums[4], sums[5]), add_neighbours(sums[6], sums[7]));
        *(Lanes *)(totals + done) =
            SHUFFLE(low, high, 0, 1, 2, 3, 12, 13, 14, 15) + SHUFFLE(low, high, 4, 5, 6, 7, 8, 9, 10, 11);
    }
    return done;
}
