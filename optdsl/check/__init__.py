"""Names, types and levels: from a spec's text to the IR, or to every error in it.

`modules` loads the files, `expansion` moves what functions declare to the optimizer, and `outline` sorts its
declarations. `names` then resolves every name and call once, in dead code too. What depends on rank or on a call's
arguments is checked as `variants` and `formulas` elaborate the spec into IR, through `states`, `statements`,
`expressions` and `builder`.
"""

from optdsl.check.program import check, draft, finish

__all__ = ["check", "draft", "finish"]
