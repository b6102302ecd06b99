"""The lower-case names that a spec's values must not take in C."""

from optdsl.ir import OPERATORS

_KEYWORDS = """
    alignas alignof asm auto bool break case char const constexpr continue default do double else enum extern false
    float for goto if inline int long nullptr register restrict return short signed sizeof static static_assert
    struct switch thread_local true typedef typeof typeof_unqual union unsigned void volatile while
"""
_STANDARD = "errno i386 int64_t linux math_errhandling size_t uint32_t uintptr_t unix"
_LOCALS = """
    decoded first_index frame from half i indices is_open job job_number keyed real rooms rounding_key tile to turn
    word words
"""
_FUNCTIONS = """
    band_of close_tile columns_of combined finish_columns first_tile from_high from_low from_named from_uniform
    in_room index_tile job_at load_element load_half multipliers next_tile open_tile position_of random_key random_word
    reduce_row reduce_rows reduce_run reduce_tensor rounding_word size_of spread_columns spread_matrices spread_rows
    start_columns start_stretch store_element store_half whole_of
"""

RESERVED = frozenset(
    [
        *f"{_KEYWORDS} {_STANDARD} {_LOCALS} {_FUNCTIONS}".split(),
        *(f"{prefix}_{operator}" for prefix in ("op", "op64") for operator in OPERATORS),
        *("op_pow_thirds", "op_pow_quarters"),
    ]
)
