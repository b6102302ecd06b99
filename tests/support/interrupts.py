"""Sends a real signal at a chosen moment of a call, so that a test can try each moment in turn."""

import inspect
import signal
import sys

import torch


def interrupted(call, moment=None, number=signal.SIGINT, since=None):
    """Counts the calls and returns in optdsl's own code, and sends the signal at that `moment`.

    With `since`, counting starts when a function of that name is reached. Gives the count, and whether a
    KeyboardInterrupt came out.
    """
    count, is_grad_enabled = 0, torch.is_grad_enabled()

    def profile(frame, event, argument):
        nonlocal count
        # Python discards an exception in a generator that it is closing.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_globals.get("__name__", "").startswith(
            "optdsl"
        ):
            count += bool(count) or since in (None, frame.f_code.co_name)
            if count == moment:
                signal.raise_signal(number)

    usual = signal.signal(number, signal.default_int_handler)
    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return count, True
    finally:
        sys.setprofile(None)
        assert signal.signal(number, usual) is signal.default_int_handler
        assert torch.is_grad_enabled() == is_grad_enabled
    return count, False
