/* Row, column and matrix values are spread to a tile's length, so that the loop reads them as it reads elements. */

/* The functions that spread are inlined only if the sizes are known, which makes each copy short and fast. */
#if ROWS
#define SPREADER INLINE
#else
#define SPREADER static __attribute__((unused))
#endif

SPREADER const real *repeat_each(real *restrict room, const real *restrict values, int64_t count, int64_t times)
{
    if (times == 1)
        return values;
    if (ROWS && times <= 4) {
        for (int64_t each = 0; each < count; each++)
#pragma GCC unroll 4
            for (int64_t time = 0; time < times; time++)
                room[each * times + time] = values[each];
        return room;
    }
    for (int64_t each = 0; each < count; each++) {
        const real value = values[each];
        int64_t done = 0;
        do {
            for (int lane = 0; lane < LANES; lane++)
                room[each * times + done + lane] = value;
            __asm__(""); /* One vector store a turn: vectorising this loop again only slows short runs. */
        } while ((done += LANES) < times);
    }
    return room;
}

INLINE const real *spread_rows(real *room, const real *values, Level level, Tile tile)
{
    return is_wide(level) ? values + tile.row : repeat_each(room, values + tile.row, tile.rows, tile.width);
}

INLINE const real *spread_matrices(real *room, const real *values, const Job *job)
{
    return repeat_each(room, values + job->matrix, job->matrices, BATCHED ? job->shape.rows * job->shape.columns : TILE);
}

/* The rows that a full tile has of each of its matrices. */
INLINE int64_t rows_of_each(const Job *job) { return BATCHED ? job->shape.rows : job->tile_rows; }

/* Whether a tile's column values repeat. If not, they are read and reduced where they lie in their buffer. */
INLINE bool columns_repeat(const Job *job) { return rows_of_each(job) > 1; }

SPREADER void spread_columns(real *restrict room, const real *restrict values, const Job *job)
{
    if (!columns_repeat(job))
        return;
    const int64_t width = job->shape.columns, rows = rows_of_each(job);
    values += job->matrix * width;
    for (int64_t matrix = 0; matrix < job->matrices; matrix++, values += width)
#pragma GCC unroll 8
        for (int64_t row = 0; row < rows; row++, room += width)
            for (int64_t done = 0; done < width; done += LANES) {
                if (ROWS && width <= LANES / 2)
                    *(HalfLanes *)room = *(const HalfLanes *)values;
                else
                    *(Lanes *)(room + done) = *(const Lanes *)(values + done);
                __asm__("");
            }
}

INLINE real *columns_of(real *room, real *values, const Job *job, Tile tile)
{
    return columns_repeat(job) ? room : values + job->matrix * job->shape.columns + tile.column;
}
