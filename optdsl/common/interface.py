"""What ties generated code to the runtime. Both the compiler and the runtime import it."""

# Raise it with any change that stops a released folder's code from working, or that its constructor lacks, such
# as a new setting. Such a folder is then compiled again on import, from the spec inside it.
INTERFACE = 9

# The option under which the runtime passes a loss scale to undo, or None. No spec can spell it.
GRAD_SCALE = "<grad_scale>"

# Those under which it passes the parameter's shape after the views, and before them.
SHAPE, OWN_SHAPE = "<shape>", "<own shape>"

# The one under which it passes `param.prefers_bfloat16`.
PREFERS_BFLOAT16 = "<prefers bfloat16>"

# The name of the method that a step runs on the parameters that have no gradient.
IDLE = "<idle>"

# The pairs of slots, in the hash of random bits, from which `randn` draws.
FIRST_NOISE = 1 << 16
# `every` gets an element's index as two numbers that float32 holds exactly. This many bits are in the low one.
LOW_INDEX_BITS = 12


def has_state(name: str) -> str:
    """The flag by which code that only reads a state is told whether it exists."""
    return f"<has {name}>"
