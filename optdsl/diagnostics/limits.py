"""How large a spec may be. Each limit is far above real specs, and keeps a refusal quick."""

FILE_BYTES = 100_000
FILES = 32

# Blocks, operators and calls inside one another. Every later stage may recurse this deep.
NESTING = 64

# Statements of one variant, and syntax nodes visited in all, once functions are inlined.
STATEMENTS = 2_000
WORK = 100_000

# The largest number that `param.ndim` may be compared with. The update is checked once for each rank.
RANK = 16

# Combinations of conditions that are tried to show that a guarded state exists.
TRUTH_TABLE_ROWS = 4**8

# A count that is written in a spec. A loop stays a loop in generated code, so it costs the compiler nothing.
LOOP_COUNT = 1_000

# Operators and operands in a size, or in a comparison of sizes that is to be static.
SIZE_NODES = 200

ERRORS = 50
