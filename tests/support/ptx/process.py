"""A process in which Triton compiles. The tests' own has set TRITON_INTERPRET, which Triton reads on import."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch


@contextmanager
def compiling_process(cache_folder):
    """Gives `call(function, ...)`, which returns or raises what the function does in that process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache_folder)):
            pool.submit(_prepare).result()
        yield lambda *arguments, **keywords: pool.submit(*arguments, **keywords).result()


def _prepare():
    torch.set_num_threads(1)
    # `torch.empty` then fills its memory with NaNs, so reading scratch before it is written spoils a result.
    torch.set_deterministic_debug_mode("warn")
