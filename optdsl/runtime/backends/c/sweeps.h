/* The frame of a generated loop over an array, which keeps loads, stores and rounding out of the rule's arithmetic:
 *
 *     BEGIN_JOB(ELEMENT, ELEMENTWISE);
 *     EACH_TILE {
 *         OPEN(grad); OPEN(param); OPEN_INDICES; OPEN_NOISE(key);
 *         EACH_ELEMENT() {
 *             DRAW_NOISE;
 *             STORE(param, LOAD(param) - lr * LOAD(grad));
 *         }
 *         CLOSE(param);
 *     }
 *
 * They are macros because the loop's `omp simd` must name the rule's own sums. The lower-case names that they use are
 * listed in optdsl/backends/c/words.py, so that no spec's value takes one. */

typedef enum {
    ELEMENTWISE, /* Its only arrays are full-size slots, so an element past the end of a tile leaves no trace. */
    STREAMING,   /* It may also use other arrays of its own length, and reduce them to a scalar. */
    SPREADING,   /* It shares values along rows or columns, or reduces to them. */
} Kind;

typedef real Reals[ROOM] __attribute__((aligned(CACHE_LINE)));

/* A loop may take a tile in stretches, and before each ask for memory that it will need later. The processor's own
 * prefetcher stops at every page, and rests while values are spread and reduced. For a loop that only streams, asking
 * costs time on an EPYC with AVX2, and gains it on a Xeon with AVX-512 if the loop is over pairs. */
#ifdef __AVX512F__
enum { STRETCH = 256, AHEAD = 2048 /* bytes */, PAIRS_PREFETCH = true };
#else
enum { STRETCH = 128, AHEAD = 2048, PAIRS_PREFETCH = false };
#endif

/* Starts the stretch at `from`, and returns its end. Stretches order a sum, so they don't depend on layouts or formats. */
INLINE int start_stretch(const Frame *frame, Kind kind, const bool *is_open, int64_t position, int from, int size)
{
    if (kind != SPREADING && !(kind == ELEMENTWISE && ALL_BF16 && PAIRS_PREFETCH))
        return size;
#pragma GCC unroll 32
    for (int slot = 0; slot < SLOTS; slot++)
        if (!CODED && is_open[slot] && frame->entry->fields[slot])
            prefetch_slot(frame, slot, position + from + AHEAD / stored_size(formats[slot]), STRETCH);
    return (int)smaller(from + STRETCH, size);
}

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#define POSITION position_of(frame, LEVEL, tile)

#define BEGIN_JOB(level, kind)                                                                      \
    const Level LEVEL = level;                                                                      \
    const Kind KIND = kind;                                                                         \
    enum { PAIRED = kind == ELEMENTWISE && ALL_BF16 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ }; \
    const Job *job = (Job[]){job_at(frame, LEVEL, job_number)};                                     \
    _Alignas(CACHE_LINE) uint32_t indices[STRIDED ? ROOM : 1], words[STOCHASTIC_CODES ? ROOM : 1];  \
    uint32_t keyed = 0; /* The `x` of rounding_word, for element `i`. */                            \
    Room rooms[SLOTS];                                                                              \
    float *decoded[SLOTS] = {0};                                                                    \
    bool is_open[SLOTS] = {0}

#define EACH_TILE for (Tile tile = first_tile(job); tile.size; tile = next_tile(job, tile))

/* Sets `i` to each place in the tile. A turn takes one element, or with PAIRED both halves of a pair. The arguments are
 * more clauses for `omp simd`. */
#define EACH_ELEMENT(...)                                                                                     \
    for (int from = 0, to;                                                                                    \
         from < tile.size && (to = start_stretch(frame, KIND, is_open, POSITION, from, tile.size)); from = to) \
        PRAGMA(omp simd linear(keyed : GOLDEN << PAIRED) __VA_ARGS__)                                         \
        for (int turn = from >> PAIRED; turn < (to + PAIRED) >> PAIRED; turn++)                               \
            PRAGMA(GCC unroll 2)                                                                              \
            for (int half = 0, i = turn << PAIRED; half <= PAIRED; half++, i++, keyed += GOLDEN)

/* Slots. AT_param is the parameter's open tile, and in FIRST_param half of a pair waits for the other. */

#define DECLARE_OPENED(name, opened) const Opened AT_##name = opened; uint32_t FIRST_##name = 0
#define OPENED(name, room, ahead) open_tile(room, ahead, frame, SLOT_##name, POSITION, tile.size, PAIRED)
#define CLOSED(name, next) \
    close_tile(AT_##name, &rooms[SLOT_##name], frame, SLOT_##name, POSITION, tile.size, PAIRED, words, next)

#define OPEN(name) \
    DECLARE_OPENED(name, OPENED(name, &rooms[SLOT_##name], decoded[SLOT_##name])); is_open[SLOT_##name] = true
#define CLOSE(name) decoded[SLOT_##name] = CLOSED(name, next_tile(job, tile))

/* Opens a slot of row, column or matrix values. Those lie in order, as `real`, and need no closing. */
#define OPEN_REALS(name) \
    DECLARE_OPENED(name, ((Opened){REALS, SLOT_AT(real, SLOT_##name, POSITION)})); is_open[SLOT_##name] = true

/* Opens a slot under another name, for stores that count only if `test` holds. If not they go to the stack, so the
 * loop has no branch. */
#define OPEN_IF(test, name, slot)           \
    enum { SLOT_##name = SLOT_##slot };     \
    Room ROOM_##name;                       \
    DECLARE_OPENED(name, (test) ? OPENED(name, &ROOM_##name, NULL) : in_room(&ROOM_##name, SLOT_##name))
#define CLOSE_IF(test, name) if (test) CLOSED(name, (Tile){0})

#define LOAD(name) (PAIRED ? load_half(AT_##name, turn, half) : load_element(AT_##name, i))
#define STORE_REAL(name, value) store_element(AT_##name, i, value, 0)
#define STORE(name, value)                                                                                        \
    (PAIRED ? (void)(FIRST_##name = store_half(AT_##name, turn, half, FIRST_##name, value, NOISE(word, SLOT_##name))) \
            : store_element(AT_##name, i, value, NOISE(word, SLOT_##name)))

/* Indices and random bits. */

#define OPEN_INDICES const uint32_t first_index = index_tile(indices, frame, POSITION, tile.size)
#define INDEX (STRIDED ? indices[i] : first_index + i)

#define OPEN_NOISE(key) const uint32_t rounding_key = key; keyed = first_index * GOLDEN + rounding_key

/* It comes before any store, because a parameter may stand in for its gradient. */
#define DRAW_NOISE                                                                                         \
    const uint32_t word = rounding_word(STRIDED ? indices[i] * GOLDEN + rounding_key : keyed, LOAD(grad)); \
    if (STOCHASTIC_CODES) words[i] = word

/* Row and column values. */

#define OF_ROW(values) values[WIDE ? 0 : i]
#define ADD_TO_ROW(total, terms, term) (WIDE ? (total += (term)) : (terms[i] = (term)))
#define FINISH_ROWS(total, terms, partials) \
    (WIDE ? reduce_row(SUM, partials, total, job, tile) : reduce_rows(SUM, partials, terms, job, tile))
