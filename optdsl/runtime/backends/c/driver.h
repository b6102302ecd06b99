/* Runs the generated loops over a table of tensors, on torch's threads.
 *
 * The generated file defines `loops`, `buffers`, LOOPS and PASSES first. BATCHED is 1 if its passes are the
 * phases for batches of small matrices, and 0 if each pass is one loop. */

#include <stdatomic.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

typedef struct {
    const Entry *table; /* Largest first. */
    const Axis *axes;
    const double *numbers;
    char *scratch;
    /* GOMP_parallel of the OpenMP runtime that torch has loaded. Calling it by pointer needs no OpenMP in the
     * compiler, and can't bring a second runtime into the process. */
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    /* The first `shared` tensors are split among the threads, pass by pass, and their buffers outlive the call.
     * Each of the others goes to one thread, which runs all of its passes while it is in the cache. */
    int64_t count, shared, threads, first_pass, end_pass;
} Call;

INLINE int64_t padded(int64_t bytes) { return pieces(bytes + LANES * sizeof(real), CACHE_LINE) * CACHE_LINE; }
INLINE int64_t block_matrices(Shape shape) { return runs_in_tile(shape.rows * shape.columns); }
INLINE int64_t job_matrices(Shape shape) { return block_matrices(shape) * (JOB / TILE); }

/* Whether a tensor fits one tile, so that each loop is one job and each total has one partial. This shortcut halves
 * the time of a tiny tensor. */
INLINE bool is_one_tile(Shape shape) { return !BATCHED && shape.batch == 1 && size_of(shape) && size_of(shape) <= TILE; }

static int64_t jobs_of(Shape shape, Level level)
{
    if (level == TENSOR)
        return 1;
    if (size_of(shape_at(shape, level)) == 0) /* An empty shard. */
        return 0;
    if (BATCHED)
        return pieces(shape.batch, job_matrices(shape));
    const Grid grid = grid_of(shape, level);
    return grid.shape.batch * grid.bands * grid.strips;
}

static int64_t partials_of(Shape shape, const Buffer *buffer)
{
    const Level from = loops[buffer->loop].level;
    if (buffer->op == KEPT || jobs_of(shape, from) == 0)
        return 1;
    if (buffer->level == TENSOR)
        return jobs_of(shape, from);
    const Grid grid = grid_of(shape, from);
    return buffer->level == COLUMN ? grid.bands : grid.strips;
}

INLINE bool is_in_block(const Buffer *buffer) { return BATCHED && buffer->level != TENSOR; }

/* Lays a tensor's buffers out from the address `start`, and returns where they end. */
static uintptr_t open_frame(Frame *frame, const Call *call, int64_t tensor, uintptr_t start)
{
    const Entry *entry = &call->table[tensor];
    *frame = (Frame){.entry = entry, .axes = call->axes, .group = call->numbers + entry->group, .shape = entry->local};
    for (int number = 0; number < BUFFERS; number++) {
        const Buffer *buffer = &buffers[number];
        frame->buffer[number] = (void *)start;
        if (is_in_block(buffer))
            continue;
        const int64_t partials = is_one_tile(frame->shape) ? 1 : partials_of(frame->shape, buffer);
        const int64_t values = size_of(shape_at(frame->shape, buffer->level)) * partials;
        start += padded(buffer->level == TENSOR ? values * sizeof(double) : buffer->is_used * values * sizeof(real));
    }
    return start;
}

INLINE int first_loop_of(int pass)
{
    int loop = pass; /* Every pass has a loop. */
    while (loop < LOOPS && loops[loop].pass < pass)
        loop++;
    return loop;
}

static void run_blocks(const Frame *frame, int pass, int64_t index, char *room)
{
    Frame block = *frame;
    for (int number = 0; number < BUFFERS; number++)
        if (is_in_block(&buffers[number]))
            block.buffer[number] = room + number * padded(TILE * sizeof(real));
    const int64_t end = smaller(frame->shape.batch, (index + 1) * job_matrices(frame->shape));
    for (block.first_matrix = index * job_matrices(frame->shape); block.first_matrix < end;) {
        block.shape.batch = smaller(block_matrices(frame->shape), end - block.first_matrix);
        for (int loop = first_loop_of(pass); loop < LOOPS && loops[loop].pass == pass; loop++)
            if (loops[loop].is_used)
                loops[loop].run(&block, index);
        block.first_matrix += block.shape.batch;
    }
}

static void run_job(const Frame *frame, int pass, int64_t index, char *room)
{
    const Loop *loop = &loops[first_loop_of(pass)];
    if (pass == 0 && ADVANCES_STEP)
        *frame->entry->step += 1;
#pragma GCC unroll 32
    for (int number = 0; number < BUFFERS; number++) {
        const Buffer *buffer = &buffers[number];
        if (buffer->level == TENSOR && buffer->op != KEPT && loops[buffer->loop].pass == pass)
            SCALARS(number)[index] = identity_of(buffer->op);
    }
    if (BATCHED && loop->level != TENSOR)
        run_blocks(frame, pass, index, room);
    else if (loop->is_used)
        loop->run(frame, index);
}

/* Combines the partials of a pass in float64, in order, leaving each total in the place of its first partial. An empty
 * shard's totals are the identity, so that other shards can complete them. */
static void combine(const Frame *frame, int pass)
{
    for (int number = 0; number < BUFFERS; number++) {
        const Buffer *buffer = &buffers[number];
        if (buffer->op == KEPT || loops[buffer->loop].pass != pass || !buffer->is_used || is_in_block(buffer))
            continue;
        const bool is_empty = jobs_of(frame->shape, loops[buffer->loop].level) == 0;
        const int64_t partials = partials_of(frame->shape, buffer), size = size_of(shape_at(frame->shape, buffer->level));
        if (buffer->level == TENSOR) {
            if (is_empty)
                SCALARS(number)[0] = identity_of(buffer->op);
            for (int64_t partial = 1; partial < partials; partial++)
                SCALARS(number)[0] = combined64(buffer->op, SCALARS(number)[0], SCALARS(number)[partial]);
            continue;
        }
        for (int64_t value = 0; (is_empty || partials > 1) && value < size; value++) {
            double total = is_empty ? identity_of(buffer->op) : ARRAY(number)[value];
            for (int64_t partial = 1; partial < partials; partial++)
                total = combined64(buffer->op, total, ARRAY(number)[partial * size + value]);
            ARRAY(number)[value] = (real)total;
        }
    }
}

/* What the threads of one call share. The scratch holds the shared tensors' frames, their buffers, and then a room
 * for each thread. */
typedef struct {
    const Call *call;
    Frame *frames;
    char *rooms;
    int64_t room_bytes;
    int pass;
    atomic_llong next_room, next_item;
} Team;

enum { BLOCK_BYTES = BATCHED * BUFFERS * (TILE * sizeof(real) + 2 * CACHE_LINE) };

static uintptr_t open_team(Team *team, const Call *call, uintptr_t start, bool is_measuring)
{
    Frame unused;
    start = pieces(start, CACHE_LINE) * CACHE_LINE;
    *team = (Team){.call = call, .frames = (Frame *)start};
    start += padded(call->shared * sizeof(Frame));
    for (int64_t tensor = 0; tensor < call->shared; tensor++)
        start = open_frame(is_measuring ? &unused : &team->frames[tensor], call, tensor, start);
    for (int64_t tensor = call->shared; tensor < call->count; tensor++)
        if (tensor == call->shared || memcmp(&call->table[tensor].local, &unused.shape, sizeof(Shape)))
            team->room_bytes = larger(team->room_bytes, open_frame(&unused, call, tensor, 0));
    team->room_bytes += BLOCK_BYTES;
    team->rooms = (char *)start;
    return start + call->threads * team->room_bytes;
}

INLINE int64_t take(atomic_llong *counter) { return atomic_fetch_add_explicit(counter, 1, memory_order_relaxed); }
INLINE char *take_room(Team *team) { return team->rooms + take(&team->next_room) * team->room_bytes; }

static void run_shared_jobs(void *argument)
{
    Team *team = argument;
    char *room = take_room(team);
    const Level level = loops[first_loop_of(team->pass)].level;
    int64_t item = take(&team->next_item), first = 0;
    for (int64_t tensor = 0; tensor < team->call->shared; tensor++) {
        const int64_t end = first + jobs_of(team->frames[tensor].shape, level);
        for (; item < end; item = take(&team->next_item))
            run_job(&team->frames[tensor], team->pass, item - first, room);
        first = end;
    }
}

static void combine_shared(void *argument)
{
    Team *team = argument;
    for (int64_t tensor; (tensor = take(&team->next_item)) < team->call->shared;)
        combine(&team->frames[tensor], team->pass);
}

static void run_whole_tensors(void *argument)
{
    Team *team = argument;
    const Call *call = team->call;
    char *room = take_room(team);
    for (int64_t tensor; (tensor = call->shared + take(&team->next_item)) < call->count;) {
        Frame frame;
        open_frame(&frame, call, tensor, (uintptr_t)room + BLOCK_BYTES);
        if (is_one_tile(frame.shape)) {
            for (int pass = 0; pass < PASSES; pass++)
                run_job(&frame, pass, 0, room);
            continue;
        }
        bool backwards = false; /* Each sweep starts where the last one ended, which is still in the cache. */
        for (int pass = 0; pass < PASSES; pass++) {
            const Loop *loop = &loops[first_loop_of(pass)];
            const int64_t jobs = jobs_of(frame.shape, loop->level);
            for (int64_t job = 0; job < jobs; job++)
                run_job(&frame, pass, backwards ? jobs - 1 - job : job, room);
            backwards ^= loop->level == ELEMENT && loop->is_used;
            combine(&frame, pass);
        }
    }
}

static void run_team(Team *team, void (*work)(void *), bool is_parallel)
{
    atomic_store(&team->next_room, 0);
    atomic_store(&team->next_item, 0);
    if (is_parallel && team->call->threads > 1)
        team->call->parallel(work, team, (unsigned)team->call->threads, 0);
    else
        work(team);
}

EXPORT int64_t optdsl_passes(void) { return PASSES; }
EXPORT int64_t optdsl_scratch_bytes(const Call *call) { return open_team(&(Team){0}, call, 0, true) + CACHE_LINE; }

/* The number of passes before a phase of a batch of small matrices. Each phase starts with a loop over scalars. */
EXPORT int64_t optdsl_passes_before(int phase)
{
    for (int loop = 0; loop < LOOPS; loop++)
        if (loops[loop].level == TENSOR && phase-- == 0)
            return loops[loop].pass;
    return PASSES;
}

/* Where in the scratch the last run has left each tensor's totals of a reduction. Those that leave totals there are
 * numbered in the order of the loops. */
EXPORT void optdsl_find_totals(const Call *call, int reduction, int64_t *offsets)
{
    const Frame *frames = (const Frame *)(pieces((uintptr_t)call->scratch, CACHE_LINE) * CACHE_LINE);
    int number = 0;
    while (number < BUFFERS && (buffers[number].op == KEPT || is_in_block(&buffers[number]) || reduction-- > 0))
        number++;
    for (int64_t tensor = 0; tensor < call->count; tensor++)
        offsets[tensor] = (char *)frames[tensor].buffer[number] - call->scratch;
}

/* Runs the call's passes on its tensors. A caller that wants only some passes must mark every tensor as shared. */
EXPORT void optdsl_run(const Call *call)
{
    Team team;
    open_team(&team, call, (uintptr_t)call->scratch, false);
    for (team.pass = (int)call->first_pass; call->shared && team.pass < call->end_pass; team.pass++)
        if (loops[first_loop_of(team.pass)].level == TENSOR) {
            run_team(&team, run_shared_jobs, false);
        } else {
            run_team(&team, run_shared_jobs, true);
            run_team(&team, combine_shared, BUFFERS > 0 && call->shared > 1);
        }
    if (call->shared < call->count)
        run_team(&team, run_whole_tensors, call->count - call->shared > 1);
}

#if SPARSE
#include "sparse.h"
#endif
