"""The lower-case names that a spec's values must not take in C."""

from optdsl.ir import OPERATORS

_KEYWORDS = """
    alignas alignof asm auto bool break case char const constexpr continue default do double else enum extern false
    float for goto if inline int long nullptr register restrict return short signed sizeof static static_assert
    struct switch thread_local true typedef typeof typeof_unqual union unsigned void volatile while
"""
_STANDARD = "errno i386 int64_t linux math_errhandling size_t uint32_t uintptr_t unix"
_LOCALS = "first_index frame from half i indices job job_number keyed position real tile to turn word words"
_FUNCTIONS = """
    band_of close_tile columns_of combined finish_columns first_tile from_bf16 from_f16 from_f32 from_f64 index_tile
    end_of_stretch from_high from_low from_named from_uniform load_half prefetch store_half multipliers rounding_word
    job_at next_tile open_tile position_of random_key random_word reduce_row reduce_rows reduce_run reduce_tensor
    size_of spread_columns spread_matrices spread_rows start_columns to_bf16 to_f16 to_f32 to_f64 whole_of
"""

RESERVED = frozenset(
    [
        *f"{_KEYWORDS} {_STANDARD} {_LOCALS} {_FUNCTIONS}".split(),
        *(f"{prefix}_{operator}" for prefix in ("op", "op64") for operator in OPERATORS),
        *("op_pow_thirds", "op_pow_quarters"),
    ]
)
