/* How a loop is cut into jobs and tiles.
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
 *   HAS_BLOCKS      Some slot is in blocks of 8-bit codes.
 *   ALL_BF16        Every full-size slot is bfloat16.
 *   STRIDED         Something lies in another order than that of the loops. See strides.h.
 *   SPARSE          The gradients are sparse, and each of their rows is taken as a tensor. See sparse.h.
 *
 * The generated file defines SLOTS, SHAPE_AXES and BUFFERS first. */

#include "numbers.h"

#ifndef SPARSE
#define SPARSE 0
#endif

enum {
    TILE = 1024,
    LANES = 8,            /* Short runs are copied this many at a time, running past their end. */
    JOB = 64 * TILE,      /* Elements that a thread takes at once. */
    BAND = 128,           /* Fewest rows in a job, which keeps column partials under 1% of a matrix. */
    STRIP = 4 * TILE,     /* Most columns in a job that has many rows. */
    CACHE_LINE = 64,      /* Bytes. */
    /* The length of a tile's arrays, which allows for running past the end by the widest vector. */
    ROOM = TILE + 2 * LANES,
};

/* A vector, or half of one, at any address. */
typedef real Lanes __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef real HalfLanes __attribute__((vector_size(LANES / 2 * sizeof(real)), aligned(sizeof(real)), may_alias));

typedef enum { TENSOR, MATRIX, ROW, COLUMN, ELEMENT } Level;
typedef enum { KEPT, SUM, AMAX, AMIN } Operator;

typedef struct {
    int64_t batch, rows, columns;
} Shape;

typedef struct {
    int64_t size, stride;
} Axis;

/* One tensor's row in the table of addresses that optdsl/runtime/backends/table.py fills. */
typedef struct {
    Shape local, whole;
    int64_t first_index;
    union {
        int64_t axes[3];
        struct { /* With SPARSE. */
            const int64_t *indices;
            int64_t listed;
        };
    };
    int64_t spare, group, stream;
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

/* How many runs of `size` values go in a tile. A multiple of LANES keeps tiles aligned, and loops free of tails. */
INLINE int64_t runs_in_tile(int64_t size)
{
    const int64_t most = larger(1, TILE / size);
    return most < 2 * LANES ? most : most / LANES * LANES;
}

INLINE Shape as_built(Shape shape) { return ROWS ? (Shape){shape.batch, ROWS, COLUMNS} : shape; }
INLINE Shape whole_of(const Frame *frame) { return as_built(frame->entry->whole); }
INLINE bool is_wide(Level level) { return WIDE && level == ELEMENT; }

/* The shape of a tensor's values at a level. Row and column values form one row for each matrix, so a loop over them
 * reads matrix values as its row values. */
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

static __attribute__((unused)) Grid grid_of_many_tiles(Shape shape, Level level)
{
    Grid grid = {.shape = shape, .tile_rows = is_wide(level) ? 1 : runs_in_tile(shape.columns)};
    grid.strip_columns = smaller(shape.columns, larger(STRIP, pieces(JOB, shape.rows * TILE) * TILE));
    grid.band_rows = pieces(larger(BAND, JOB / grid.strip_columns), grid.tile_rows) * grid.tile_rows;
    grid.bands = pieces(shape.rows, grid.band_rows);
    grid.strips = pieces(shape.columns, grid.strip_columns);
    return grid;
}

/* Cuts a level's values into jobs. A matrix that fits a tile skips the divisions, which take longer than its update. */
INLINE Grid grid_of(Shape tensor, Level level)
{
    const Shape shape = shape_at(tensor, level);
    if (shape.rows * shape.columns > TILE)
        return grid_of_many_tiles(shape, level);
    return (Grid){shape, is_wide(level) ? 1 : shape.rows, shape.rows, shape.columns, .bands = 1, .strips = 1};
}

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
        job.matrices = job.tile_rows = 1; /* Both are 1 already. This tells the compiler. */
    return job;
}

/* The tile of a job that starts at a row and a column. Past the end of the job, its size is 0. */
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

/* The address of a slot's value. It is computed in integers, because the slot of a state that is not in use is null. */
#define SLOT_AT(Type, number, position) ((Type *)((uintptr_t)frame->entry->fields[number] + (position) * sizeof(Type)))
#define ARRAY(number) ((real *)frame->buffer[number])
#define SCALARS(number) ((double *)frame->buffer[number])

#include "strides.h"
#include "formats.h"
#include "spreading.h"
#include "reducing.h"
#include "sweeps.h"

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
