"""What ties generated code to the runtime. Both the compiler and the runtime import it."""

# Raise it with any change that stops an existing generated folder from working.
INTERFACE = 1

# The option under which the runtime passes a loss scale to undo, or None. No spec can spell it.
GRAD_SCALE = "<grad_scale>"
