/* Short blocks of 8-bit codes. Each is one row, and a tile holds whole rows. A loop for each would leave most lanes
 * idle, so what a row shares is spread to the tile's length, and the codes take one flat loop. */

/* Repeats each of `rows` values `width` times, running up to LANES past the end. */
INLINE void spread_to_codes(float *restrict room, const float *restrict values, int rows, int width)
{
    for (int row = 0; row < rows; row++)
        for (int done = 0; done < width; done += LANES) {
            for (int lane = 0; lane < LANES; lane++)
                room[row * width + done + lane] = values[row];
            __asm__(""); /* One vector store a turn. */
        }
}

static __attribute__((unused)) void decode_short_blocks(float *restrict values, const Frame *frame, int slot,
                                                        int64_t position, int count)
{
    const int width = (int)frame->shape.columns, rows = count / width;
    const uint8_t *stored = EXTRA_AT(uint8_t, slot, position / width);
    _Alignas(CACHE_LINE) float scales[TILE], spread[ROOM];
    uint8_t codes[ROOM];
    memcpy(codes, SLOT_AT(uint8_t, slot, position), count);
#pragma omp simd
    for (int row = 0; row < rows; row++)
        scales[row] = unpacked(stored[row]);
    spread_to_codes(spread, scales, rows, width);
    for (int i = 0; i < count; i += VECTOR) {
        const Ints is_signed = (Ints)FLOATS_AT(spread) >> 31, code = load_bytes(codes + i, true) & (is_signed | 255);
        const Ints unit = ((Ints)filled(1.0 / 127) & is_signed) | ((Ints)filled(1.0 / 255) & ~is_signed);
        FLOATS_AT(values) = signed_values(code, floats_of(code) * (Floats)unit, magnitudes(FLOATS_AT(spread)));
    }
}

/* Each row's largest magnitude, negated if a value is below zero. */
INLINE void find_peaks(float *restrict peaks, const float *restrict values, int rows, int width)
{
    for (int row = 0; row < rows; row++, values += width) {
        int32_t magnitude = 0;
        uint32_t most = 0;
        for (int i = 0; i < width; i++) {
            const uint32_t bits = bits_of(values[i]);
            magnitude = magnitude > (int32_t)(bits & INT32_MAX) ? magnitude : (int32_t)(bits & INT32_MAX);
            most = most > bits ? most : bits;
        }
        peaks[row] = float_of((uint32_t)magnitude | (uint32_t)(most > 1u << 31) << 31);
    }
}

static __attribute__((unused)) void encode_short_blocks(const float *restrict values, CodeNoise noise, const Frame *frame,
                                                        int slot, int64_t position, int count)
{
    const int width = (int)frame->shape.columns, rows = count / width;
    uint8_t codes[ROOM], *restrict stored = EXTRA_AT(uint8_t, slot, position / width);
    _Alignas(CACHE_LINE) float peaks[TILE], factors[TILE], spread[ROOM]; /* A factor has the sign of its scale. */
    uint32_t not_finite = 0;
    switch (width) { /* The usual ranks of adapters are compiled with their loops unrolled. */
    case 4: find_peaks(peaks, values, rows, 4); break;
    case 8: find_peaks(peaks, values, rows, 8); break;
    case 16: find_peaks(peaks, values, rows, 16); break;
    default: find_peaks(peaks, values, rows, width);
    }
#pragma omp simd reduction(| : not_finite)
    for (int row = 0; row < rows; row++) {
        const float scale = unpacked(stored[row] = packed(peaks[row]));
        factors[row] = copysignf(factor_of(scale), scale);
        not_finite |= !is_finite(peaks[row]);
    }
    spread_to_codes(spread, factors, rows, width);
    for (int i = 0; i < count; i += VECTOR) {
        const Floats value = FLOATS_AT(values), factor = FLOATS_AT(spread);
        const Ints code = unsigned_codes(roots(magnitudes(value)), magnitudes(factor), noise_from(noise, i));
        store_bytes(codes + i, with_signs(kept_above_zero(code, (value > 0) & (factor > 0)), value));
    }
    for (int row = 0, done = 0; not_finite && row < rows; row++, done += width)
        if (!is_finite(peaks[row]))
            stored[row] = packed(encode_not_finite(codes + done, values + done, noise_from(noise, done), width, true));
    memcpy(SLOT_AT(uint8_t, slot, position), codes, count);
}
