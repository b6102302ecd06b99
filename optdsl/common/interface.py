"""What ties generated code to the runtime. Both the compiler and the runtime import it."""

# Raise it with any change that stops a released folder's code from working. Such a folder is then compiled again
# on import, from the spec inside it.
INTERFACE = 2

# The option under which the runtime passes a loss scale to undo, or None. No spec can spell it.
GRAD_SCALE = "<grad_scale>"
