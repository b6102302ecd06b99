/* Combines the terms that a loop leaves in a tile. A row's partials lie one for each strip, a column's one for each
 * band, and a tensor's one for each job. */

INLINE double identity_of(Operator op) { return op == SUM ? 0 : op == AMAX ? -INFINITY : INFINITY; }
INLINE real combined(Operator op, real a, real b) { return op == SUM ? a + b : op == AMAX ? op_max(a, b) : op_min(a, b); }

INLINE double combined64(Operator op, double a, double b)
{
    return op == SUM ? a + b : op == AMAX ? op64_max(a, b) : op64_min(a, b);
}

INLINE real reduce_run(Operator op, const real *terms, int count)
{
    enum { CHAINS = 4 * LANES }; /* Independent chains of additions hide the latency of each. */
    real total = (real)identity_of(op);
    int done = 0;
    if (count >= CHAINS) {
        real lanes[CHAINS];
        memcpy(lanes, terms, sizeof lanes);
        for (done = CHAINS; done + CHAINS <= count; done += CHAINS)
#pragma omp simd
            for (int lane = 0; lane < CHAINS; lane++)
                lanes[lane] = combined(op, lanes[lane], terms[done + lane]);
        for (int lane = 0; lane < LANES; lane++) {
            const real low = combined(op, lanes[lane], lanes[lane + LANES]);
            total = combined(op, total, combined(op, low, combined(op, lanes[lane + 2 * LANES], lanes[lane + 3 * LANES])));
        }
    }
    for (; done < count; done++)
        total = combined(op, total, terms[done]);
    return total;
}

INLINE real *rows_of(real *partials, const Job *job, Tile tile)
{
    return partials + job->strip * job->shape.batch * job->shape.rows + tile.row;
}

/* Adds the term of a tile that lies in one row to that row's partial. */
INLINE void reduce_row(Operator op, real *partials, real term, const Job *job, Tile tile)
{
    real *total = rows_of(partials, job, tile);
    *total = tile.column == job->column ? term : combined(op, *total, term);
}

#if defined __AVX2__ && !REAL_IS_DOUBLE
#include "rows_avx2.h"
#else
#define sum_rows_by_eights(...) 0
#endif

/* Reduces each row of a tile into its partial. It may overwrite `terms`. */
INLINE void reduce_rows(Operator op, real *partials, real *terms, const Job *job, Tile tile)
{
    if (!BATCHED && tile.rows == 1) {
        reduce_row(op, partials, reduce_run(op, terms, tile.width), job, tile);
        return;
    }
    real *restrict totals = rows_of(partials, job, tile);
    if (op == SUM && tile.width > 4) {
        const int done = sum_rows_by_eights(totals, terms, tile.rows, tile.width);
        totals += done, terms += done * tile.width, tile.rows -= done;
    }
    if (ROWS && tile.width < LANES) {
#pragma omp simd
        for (int row = 0; row < tile.rows; row++) {
            real total = terms[row * tile.width];
#pragma GCC unroll 8
            for (int column = 1; column < tile.width; column++)
                total = combined(op, total, terms[row * tile.width + column]);
            totals[row] = total;
        }
        return;
    }
    /* Combining neighbours halves short rows for the whole tile at once, which vectorises where rows would not. */
    real spare[TILE / 2], *halves = spare;
    int width = tile.width;
    for (; width % 2 == 0 && width < 8 * LANES; width /= 2) {
#pragma omp simd
        for (int64_t i = 0; i < tile.rows * width / 2; i++)
            halves[i] = combined(op, terms[2 * i], terms[2 * i + 1]);
        real *used = terms;
        terms = halves, halves = used;
    }
    if (width == 1)
        memcpy(totals, terms, tile.rows * sizeof(real));
    else
        for (int row = 0; row < tile.rows; row++)
            totals[row] = reduce_run(op, terms + row * width, width);
}

INLINE real *band_of(real *partials, const Job *job)
{
    return partials + job->band * job->shape.batch * job->shape.columns;
}

INLINE void start_columns(Operator op, real *room, real *partials, const Job *job)
{
    real *totals = columns_of(room, band_of(partials, job), job, first_tile(job));
    const int64_t count = job->tile_rows * (job->end_column - job->column);
    for (int64_t i = 0; i < count; i++)
        totals[i] = (real)identity_of(op);
}

#define SUM_DOWN(Vector, total, terms, rows, width)                            \
    {                                                                          \
        Vector sum = *(const Vector *)(terms);                                 \
        _Pragma("GCC unroll 8") for (int64_t row = 1; row < (rows); row++)     \
            sum += *(const Vector *)((terms) + row * (width));                 \
        *(Vector *)(total) = sum;                                              \
    }

INLINE void finish_columns(Operator op, const real *room, real *partials, const Job *job)
{
    if (!columns_repeat(job))
        return;
    const int64_t width = job->shape.columns, rows = rows_of_each(job);
    real *totals = band_of(partials, job) + job->matrix * width;
    if (BATCHED && op == SUM) { /* A block's buffers are its own, so it can run past the end of a row. */
        for (int64_t matrix = 0; matrix < job->matrices; matrix++, room += rows * width, totals += width)
            if (ROWS && width <= LANES / 2)
                SUM_DOWN(HalfLanes, totals, room, rows, width)
            else
                for (int64_t done = 0; done < width; done += LANES)
                    SUM_DOWN(Lanes, totals + done, room + done, rows, width)
        return;
    }
    for (int64_t matrix = 0; matrix < job->matrices; matrix++, room += rows * width, totals += width)
        for (int64_t column = 0; column < width; column++) {
            double total = room[column];
            for (int64_t row = 1; row < rows; row++)
                total = combined64(op, total, room[row * width + column]);
            totals[column] = (real)total;
        }
}

INLINE void reduce_tensor(Operator op, double *partials, const Job *job, real term)
{
    partials[job->index] = combined64(op, partials[job->index], term);
}
