/* How a loop is cut into jobs and tiles, and how coarser values get into and out of a tile.
 *
 * A tile is at most TILE values that lie side by side: whole rows if they are short, or else part of one. So the
 * body of every loop is flat and vectorises, whatever the shape. Row and column values are spread to the tile's
 * length before it, and the terms of row and column reductions are combined after it.
 *
 * Jobs and tiles follow from the shape alone, and partial results combine in a fixed order. That is why results
 * do not depend on the number of threads.
 *
 * Each library is built for one kind of tensor:
 *
 *   WIDE            Rows are long. A tile of elements lies in one row, so nothing along rows is spread.
 *   BATCHED         Matrices are small, and a tile holds several.
 *   ROWS, COLUMNS   With BATCHED, the size of every matrix, or 0. Knowing it, the compiler unrolls the short loops.
 *   TRANSPOSED      Matrices lie column by column, and the loops are those with rows and columns exchanged.
 *   CODED           Some slot is stored as two tensors. See formats.h.
 *   STRIDED         Something lies in another order than that of the loops. See strides.h.
 *
 * The generated file defines SLOTS, SHAPE_AXES and BUFFERS first. */

#include "numbers.h"

enum {
    TILE = 1024,
    LANES = 8,            /* Short runs are copied this many at a time, running past their end. */
    ROOM = TILE + LANES,  /* So arrays have this much room. */
    JOB = 64 * TILE,      /* Elements that a thread takes at once. */
    BAND = 128,           /* Fewest rows in a job, which keeps column partials under 1% of a matrix. */
    STRIP = 4 * TILE,     /* Most columns in a job that has many rows. */
};

typedef enum { TENSOR, MATRIX, ROW, COLUMN, ELEMENT } Level;
typedef enum { KEPT, SUM, AMAX, AMIN } Operator;

typedef struct {
    int64_t batch, rows, columns;
} Shape;

typedef struct {
    int64_t size, stride;
} Axis;

/* optdsl/runtime/backends/table.py describes it. */
typedef struct {
    Shape local, whole;
    int64_t first_index, axes[3], spare, group, stream;
    double *step;
    int64_t fields[SLOTS + SHAPE_AXES + CODED * SLOTS];
} Entry;

/* A tensor, or a block of its matrices, with the buffers between its loops. */
typedef struct {
    const Entry *entry;
    const Axis *axes;
    const double *group;
    Shape shape;
    int64_t first_matrix;
    void *buffer[BUFFERS + 1];
} Frame;

/* The values of one loop as a batch of matrices, cut into bands of rows and strips of columns. */
typedef struct {
    Shape shape;
    int64_t tile_rows, band_rows, strip_columns, bands, strips;
} Grid;

/* A band of a strip of one matrix, or a few whole matrices that fit in one tile. */
typedef struct {
    Shape shape;
    int64_t index, band, strip;
    int64_t matrix, matrices;
    int64_t row, end_row; /* Counted through the whole batch. */
    int64_t column, end_column;
    int64_t tile_rows;
} Job;

typedef struct {
    int64_t start, row, column;
    int rows, width, size;
} Tile;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
INLINE int64_t size_of(Shape shape) { return shape.batch * shape.rows * shape.columns; }

INLINE Shape as_built(Shape shape) { return ROWS ? (Shape){shape.batch, ROWS, COLUMNS} : shape; }
INLINE Shape whole_of(const Frame *frame) { return as_built(frame->entry->whole); }
INLINE bool is_wide(Level level) { return WIDE && level == ELEMENT; }

/* A loop over rows or columns has one row of its own for each matrix, so matrix values are its row values. */
INLINE Shape shape_at(Shape shape, Level level)
{
    switch (level) {
    case ELEMENT: return shape;
    case ROW: return (Shape){1, shape.batch, shape.rows};
    case COLUMN: return (Shape){1, shape.batch, shape.columns};
    case MATRIX: return (Shape){1, 1, shape.batch};
    default: return (Shape){1, 1, 1};
    }
}

static Grid grid_of(Shape tensor, Level level)
{
    const Shape shape = shape_at(tensor, level);
    Grid grid = {.shape = shape, .tile_rows = is_wide(level) ? 1 : larger(1, TILE / shape.columns)};
    grid.strip_columns = smaller(shape.columns, larger(STRIP, pieces(JOB, shape.rows * TILE) * TILE));
    grid.band_rows = pieces(larger(BAND, JOB / grid.strip_columns), grid.tile_rows) * grid.tile_rows;
    grid.bands = pieces(shape.rows, grid.band_rows);
    grid.strips = pieces(shape.columns, grid.strip_columns);
    return grid;
}

INLINE int64_t jobs_in(const Grid *grid) { return grid->shape.batch * grid->bands * grid->strips; }

static __attribute__((unused)) Job job_in_grid(Shape tensor, Level level, int64_t index)
{
    const Grid grid = grid_of(tensor, level);
    const Shape shape = grid.shape;
    Job job = {.shape = shape, .index = index, .matrices = 1, .tile_rows = smaller(grid.tile_rows, shape.rows)};
    if (index) { /* Small tensors have only one job, and division is slow. */
        job.strip = index % grid.strips;
        job.band = index / grid.strips % grid.bands;
        job.matrix = index / grid.strips / grid.bands;
    }
    job.row = job.matrix * shape.rows + job.band * grid.band_rows;
    job.end_row = smaller(job.row + grid.band_rows, (job.matrix + 1) * shape.rows);
    job.column = job.strip * grid.strip_columns;
    job.end_column = smaller(job.column + grid.strip_columns, shape.columns);
    return job;
}

/* All of a block of small matrices, as one tile. */
INLINE Job job_of_block(Shape block, Level level, int64_t index)
{
    const Shape shape = shape_at(block, level);
    const int64_t rows = shape.batch * shape.rows;
    return (Job){.shape = shape, .index = index, .matrices = shape.batch, .end_row = rows,
                 .end_column = shape.columns, .tile_rows = rows};
}

INLINE Job job_at(const Frame *frame, Level level, int64_t index)
{
    Job job = BATCHED ? job_of_block(as_built(frame->shape), level, index) : job_in_grid(frame->shape, level, index);
    if (is_wide(level))
        job.matrices = job.tile_rows = 1; /* So they are already, but now the compiler knows. */
    return job;
}

/* Its size is 0 past the end of the job. */
INLINE Tile tile_at(const Job *job, int64_t row, int64_t column)
{
    const int rows = (int)smaller(job->tile_rows, job->end_row - row);
    const int width = (int)smaller(TILE, job->end_column - column);
    return (Tile){row * job->shape.columns + column, row, column, rows, width, rows * width};
}

INLINE Tile first_tile(const Job *job) { return tile_at(job, job->row, job->column); }

INLINE Tile next_tile(const Job *job, Tile tile)
{
    if (BATCHED)
        return (Tile){0};
    const bool row_goes_on = tile.column + tile.width < job->end_column;
    return row_goes_on ? tile_at(job, tile.row, tile.column + tile.width) : tile_at(job, tile.row + tile.rows, job->column);
}

/* Where a tile starts among all the values of its level in the tensor. */
INLINE int64_t position_of(const Frame *frame, Level level, Tile tile)
{
    const Shape before = {frame->first_matrix, frame->shape.rows, frame->shape.columns};
    return size_of(shape_at(as_built(before), level)) + tile.start;
}

/* Integer arithmetic, because the slot of a state that is not in use is null. */
#define SLOT_AT(Type, number, position) ((Type *)((uintptr_t)frame->entry->fields[number] + (position) * sizeof(Type)))
#define ARRAY(number) ((real *)frame->buffer[number])
#define SCALARS(number) ((double *)frame->buffer[number])

#include "strides.h"
#include "formats.h"

/* Spreading. */

/* Where the sizes are known, a copy in each loop is both short and fast. */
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
#pragma GCC unroll 4
        for (int64_t row = 0; row < rows; row++, room += width)
            for (int64_t done = 0; done < width; done += LANES) {
                memcpy(room + done, values + done, (ROWS && width <= 4 ? 4 : LANES) * sizeof(real));
                __asm__("");
            }
}

INLINE real *columns_of(real *room, real *values, const Job *job, Tile tile)
{
    return columns_repeat(job) ? room : values + job->matrix * job->shape.columns + tile.column;
}

/* Reducing. A row's partials lie one for each strip, a column's one for each band, and a tensor's one for each job. */

INLINE double identity_of(Operator op) { return op == SUM ? 0 : op == AMAX ? -INFINITY : INFINITY; }
INLINE real combined(Operator op, real a, real b) { return op == SUM ? a + b : op == AMAX ? op_max(a, b) : op_min(a, b); }

INLINE double combined64(Operator op, double a, double b)
{
    return op == SUM ? a + b : op == AMAX ? op64_max(a, b) : op64_min(a, b);
}

INLINE real reduce_run(Operator op, const real *terms, int count)
{
    enum { CHAINS = 4 * LANES }; /* Independent ones hide the latency of an addition. */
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

/* For a tile that lies in one row. */
INLINE void reduce_row(Operator op, real *partials, real term, const Job *job, Tile tile)
{
    real *total = rows_of(partials, job, tile);
    *total = tile.column == job->column ? term : combined(op, *total, term);
}

/* Uses up `terms`. */
INLINE void reduce_rows(Operator op, real *partials, real *terms, const Job *job, Tile tile)
{
    if (!BATCHED && tile.rows == 1) {
        reduce_row(op, partials, reduce_run(op, terms, tile.width), job, tile);
        return;
    }
    real *restrict totals = rows_of(partials, job, tile);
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

INLINE void finish_columns(Operator op, const real *room, real *partials, const Job *job)
{
    if (!columns_repeat(job))
        return;
    const int64_t width = job->shape.columns, rows = rows_of_each(job);
    real *totals = band_of(partials, job) + job->matrix * width;
    if (ROWS) { /* A block's buffers are its own, so it can run past the end of a row. */
        const int lanes = width <= 4 ? 4 : LANES;
        for (int64_t matrix = 0; matrix < job->matrices; matrix++, room += rows * width, totals += width)
            for (int64_t done = 0; done < width; done += lanes) {
                real run[LANES];
                memcpy(run, room + done, lanes * sizeof(real));
#pragma GCC unroll 4
                for (int64_t row = 1; row < rows; row++)
#pragma omp simd
                    for (int lane = 0; lane < lanes; lane++)
                        run[lane] = combined(op, run[lane], room[row * width + done + lane]);
                memcpy(totals + done, run, lanes * sizeof(real));
            }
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

/* What the generated file tells the driver. */

typedef struct {
    int pass; /* The loops of one pass run together, on a block of small matrices at a time. */
    Level level;
    bool is_used;
    void (*run)(const Frame *frame, int64_t job_number);
} Loop;

typedef struct {
    Level level;
    Operator op;
    int loop; /* The one that writes it. */
    bool is_used;
} Buffer;
