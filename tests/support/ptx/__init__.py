"""Runs the PTX that Triton compiles, thread by thread in NumPy, on the memory of CPU tensors.

| File | Job |
|---|---|
| `parsing` | Text to functions and instructions |
| `registers` | Each thread's registers, read and written by type |
| `arithmetic` | The instructions that stay within a thread |
| `transfers` | Those that reach memory or other threads |
| `memory`, `races` | Global and shared memory, with the checks of alignment, bounds and races |
| `allocations` | Which addresses are in bounds |
| `machine` | Branches, calls and barriers: which threads run next |
| `driver` | A driver for Triton that launches on the machine |
| `process` | The process that this needs, in which Triton compiles and doesn't interpret |

It knows the instructions that the kernels have needed so far. To add one, give it a function in `arithmetic` or
`transfers`, and a row in tests/triton/test_emulator.py.
"""
