/* Runs the generated loops on the rows that sparse gradients hold.
 *
 * An entry describes the first row of a tensor as a small tensor of its own. The loops over scalars run once. All the
 * others then run on one row after another, with the entry's addresses moved to that row. No loop reduces over rows.
 *
 * A listing is one of a gradient's indices, with its values. A row's listings are summed in their order, so the
 * result does not depend on the number of threads. */

typedef GRADIENT Gradient; /* float or double. */

enum {
    FIELDS = SLOTS + SHAPE_AXES + CODED * SLOTS,
    NONE = -1,
    ROW_JOB = 16 * TILE, /* Elements that a thread takes at once. */
    LEAST_ROW = 64,      /* A row costs as much as this many elements at least. */
    ROWS_AHEAD = 8,      /* How early a row is asked for. In a large table, each misses the cache and the TLB. */
    MOST_AHEAD = 1024,   /* Bytes of a row that are asked for. The processor's own prefetcher follows with the rest. */
};

typedef struct {
    Frame frame;     /* Its buffers hold the tensor's scalars. */
    int64_t distinct;
    int64_t *firsts; /* The first listing of each distinct row. */
    int64_t *nexts;  /* For each listing, the next one of the same row. */
    int64_t *lasts;  /* A hash table of each row's latest listing. */
} Listings;

typedef struct {
    Team team;
    Listings *tensors;
    const int64_t (*row_bytes)[FIELDS];
} RowTeam;

/* The hash table has 2 to this power places, of which a quarter at most are taken. */
INLINE int hash_bits(int64_t count) { return 66 - __builtin_clzll((uint64_t)count | 1); }
INLINE int64_t row_cost(const Entry *entry) { return larger(size_of(entry->local), LEAST_ROW); }
INLINE int64_t sums_bytes(const Entry *entry) { return padded(size_of(entry->local) * sizeof(Gradient)); }

/* Lays out the scratch from the address `start`, and returns where it ends. */
static uintptr_t open_row_team(RowTeam *rows, const Call *call, uintptr_t start, bool is_measuring)
{
    start = pieces(start, CACHE_LINE) * CACHE_LINE;
    *rows = (RowTeam){.team = {.call = call}, .tensors = (Listings *)start};
    start += padded(call->count * sizeof(Listings));
    for (int64_t tensor = 0; tensor < call->count; tensor++) {
        Listings unused, *own = is_measuring ? &unused : &rows->tensors[tensor];
        const Entry *entry = &call->table[tensor];
        const uintptr_t end = open_frame(&own->frame, call, tensor, start);
        rows->team.room_bytes = larger(rows->team.room_bytes, sums_bytes(entry) + (end - start));
        const int64_t listing_bytes = padded(entry->listed * sizeof(int64_t));
        own->firsts = (int64_t *)end;
        own->nexts = (int64_t *)(end + listing_bytes);
        own->lasts = (int64_t *)(end + 2 * listing_bytes);
        start = end + 2 * listing_bytes + padded(sizeof(int64_t) << hash_bits(entry->listed));
    }
    rows->team.rooms = (char *)start;
    return start + call->threads * rows->team.room_bytes;
}

static void chain_listings(Listings *own)
{
    const Entry *entry = own->frame.entry;
    const int bits = hash_bits(entry->listed);
    const uint64_t mask = ((uint64_t)1 << bits) - 1;
    int64_t distinct = 0, *restrict firsts = own->firsts, *restrict nexts = own->nexts, *restrict lasts = own->lasts;
    memset(lasts, NONE, sizeof(int64_t) << bits);
    for (int64_t listing = 0; listing < entry->listed; listing++) {
        const int64_t index = entry->indices[listing];
        uint64_t place = (uint64_t)index * 0x9e3779b97f4a7c15u >> (64 - bits);
        while (lasts[place] != NONE && entry->indices[lasts[place]] != index)
            place = (place + 1) & mask;
        *(lasts[place] == NONE ? &firsts[distinct++] : &nexts[lasts[place]]) = listing;
        lasts[place] = listing;
        nexts[listing] = NONE;
    }
    own->distinct = distinct;
}

INLINE bool is_over_scalars(int pass) { return loops[first_loop_of(pass)].level == TENSOR; }

static void prepare_tensors(void *argument)
{
    RowTeam *rows = argument;
    for (int64_t tensor; (tensor = take(&rows->team.next_item)) < rows->team.call->count;) {
        chain_listings(&rows->tensors[tensor]);
        for (int pass = 0; pass < PASSES; pass++)
            if (is_over_scalars(pass))
                run_job(&rows->tensors[tensor].frame, pass, 0, NULL);
    }
}

/* The gradient of the row whose first listing this is: where it lies if it is listed once, and otherwise in `sums`. */
INLINE const Gradient *gradient_of(const Listings *own, int64_t listing, Gradient *restrict sums)
{
    const int64_t size = size_of(own->frame.shape);
    const Gradient *values = (const Gradient *)(uintptr_t)own->frame.entry->fields[SLOT_grad];
    if (own->nexts[listing] == NONE)
        return values + listing * size;
    memcpy(sums, values + listing * size, size * sizeof(Gradient));
    while ((listing = own->nexts[listing]) != NONE)
#pragma omp simd
        for (int64_t i = 0; i < size; i++)
            sums[i] += values[listing * size + i];
    return sums;
}

INLINE void prefetch_row(const Listings *own, const int64_t *row_bytes, int64_t number)
{
    const Entry *entry = own->frame.entry;
    const int64_t index = entry->indices[own->firsts[number]];
    for (int field = 0; field < FIELDS; field++) {
        const uintptr_t start = entry->fields[field] + index * row_bytes[field];
        const uintptr_t end = start + smaller(row_bytes[field], MOST_AHEAD);
        for (uintptr_t line = start & -CACHE_LINE; row_bytes[field] && line < end; line += CACHE_LINE)
            __builtin_prefetch((const void *)line, 1);
    }
}

/* Updates the distinct rows of one tensor from number `from` up to `to`. */
static void run_rows(const RowTeam *rows, int64_t tensor, int64_t from, int64_t to, char *room)
{
    const Listings *own = &rows->tensors[tensor];
    const int64_t *row_bytes = rows->row_bytes[tensor];
    const Entry *entry = own->frame.entry;
    Entry row = *entry;
    Frame frame;
    open_frame(&frame, rows->team.call, tensor, (uintptr_t)room + sums_bytes(entry));
    frame.entry = &row;
    for (int number = 0; number < BUFFERS; number++)
        if (buffers[number].level == TENSOR && buffers[number].op == KEPT)
            frame.buffer[number] = own->frame.buffer[number];
    const bool is_small = is_one_tile(frame.shape);
    for (int64_t number = from, ahead = from; number < to; number++) {
        for (; ahead < smaller(number + ROWS_AHEAD, to); ahead++)
            prefetch_row(own, row_bytes, ahead);
        const int64_t index = entry->indices[own->firsts[number]];
        for (int field = 0; field < FIELDS; field++)
            row.fields[field] = entry->fields[field] + index * row_bytes[field];
        row.fields[SLOT_grad] = (int64_t)(uintptr_t)gradient_of(own, own->firsts[number], (Gradient *)room);
        row.first_index = index * size_of(frame.shape);
#pragma GCC unroll 32
        for (int pass = 0; pass < PASSES; pass++) {
            if (is_over_scalars(pass))
                continue;
            const int64_t jobs = is_small ? 1 : jobs_of(frame.shape, loops[first_loop_of(pass)].level);
            for (int64_t job = 0; job < jobs; job++)
                run_job(&frame, pass, job, room);
            if (!is_small)
                combine(&frame, pass);
        }
    }
}

static void run_row_jobs(void *argument)
{
    RowTeam *rows = argument;
    char *room = take_room(&rows->team);
    int64_t item = take(&rows->team.next_item), first = 0;
    for (int64_t tensor = 0; tensor < rows->team.call->count; tensor++) {
        const int64_t distinct = rows->tensors[tensor].distinct;
        const int64_t length = pieces(ROW_JOB, row_cost(&rows->team.call->table[tensor]));
        const int64_t end = first + pieces(distinct, length);
        for (; item < end; item = take(&rows->team.next_item))
            run_rows(rows, tensor, (item - first) * length, smaller((item - first + 1) * length, distinct), room);
        first = end;
    }
}

EXPORT int64_t optdsl_scratch_bytes_for_rows(const Call *call)
{
    RowTeam rows;
    return open_row_team(&rows, call, 0, true) + CACHE_LINE;
}

/* `row_bytes` has, for each field of each entry, the distance from one row to the next. */
EXPORT void optdsl_run_on_rows(const Call *call, const int64_t (*row_bytes)[FIELDS])
{
    RowTeam rows;
    open_row_team(&rows, call, (uintptr_t)call->scratch, false);
    rows.row_bytes = row_bytes;
    int64_t cost = 0;
    for (int64_t tensor = 0; tensor < call->count; tensor++)
        cost += call->table[tensor].listed * row_cost(&call->table[tensor]);
    run_team(&rows.team, prepare_tensors, cost >= 2 * ROW_JOB && call->count > 1);
    run_team(&rows.team, run_row_jobs, cost >= 2 * ROW_JOB);
}
