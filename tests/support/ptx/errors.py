"""What the emulator reports."""


class Fault(Exception):
    """The kernel did something that a GPU would trap, hang on, or answer with an undefined result."""


class Misaligned(Fault):
    """An address is not a multiple of the size that is loaded or stored."""


class OutOfBounds(Fault):
    """An access lies outside every live tensor, or outside the program's shared memory."""


class Divergence(Fault):
    """Some threads wait at a barrier or a shuffle that the others never reach."""


class Race(Fault):
    """Two threads use the same byte with no barrier between them, and the outcome depends on their order."""


class Unsupported(Exception):
    """The kernel may be right, but the emulator doesn't know one of its instructions or operands."""

    def __str__(self):
        return f"the emulator doesn't know {self.args[0]}"
