"""Finds the system's C compiler, and builds libraries with it."""

import contextlib
import ctypes
import errno
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

from optdsl.common.folders import in_cache
from optdsl.common.waiting import announce
from optdsl.runtime.backends.c import cache as library_cache
from optdsl.runtime.model.errors import BuildError

_HEADERS = Path(__file__).parent
_ADVICE = "Install gcc or clang (`apt install gcc`, or `xcode-select --install` on macOS), or name one in CC."
_NOT_STORED = "the C kernels could not be stored or loaded"

# No -ffast-math: it breaks NaN handling, and can make the whole process flush subnormals. No contraction: a
# loop's vector body and its tail must round alike.
_ARITHMETIC = ("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")
# With wide vectors, gcc 12 can misalign a local that a leaf function reaches only through a pointer, and an aligned
# store then crashes. The stack protector's call keeps any function that takes a local's address from being a leaf.
_UNIX = () if sys.platform == "win32" else ("-fPIC", "-fstack-protector-strong")
_REQUIRED = ("-std=c11", "-O2", "-shared", *_ARITHMETIC, *_UNIX)
# GCC's flags for vectorising. Peeling a loop for alignment would make sums depend on addresses.
_GCC: tuple[str, ...] = ("-ftree-vectorize", "-fvect-cost-model=dynamic", "--param=vect-max-peeling-for-alignment=0")
# Scheduling puts other work between a root and the division that waits for it.
_GCC += ("-fschedule-insns", "-fsched-pressure")
# Left to themselves, compilers use only half of an AVX-512 register.
_X86 = ("-march=native", "-mprefer-vector-width=512")
# The optional flags, best first. A toolchain uses the first set that its compiler accepts.
_TUNINGS = (
    (*_X86, "-fopenmp-simd", *_GCC),
    (*_X86, "-fopenmp-simd"),
    ("-march=native", "-fopenmp-simd", *_GCC),
    ("-march=native", "-fopenmp-simd"),
    ("-mcpu=native", "-fopenmp-simd"),
    ("-march=native", *_GCC),
    ("-fopenmp-simd",),
    (),
)
_PROBE = "#include <math.h>\n#include <stdatomic.h>\ndouble probe(double x) { return sqrt(x); }\n"


@dataclass(frozen=True)
class Toolchain:
    """A compiler and its flags. An empty `command` stands for the cache alone, and `identity` then says why."""

    command: tuple[str, ...]
    identity: str
    extra: str


class Build:
    """Builds and loads a library in a thread. If that thread is missing, as after a fork, `wait` does the work."""

    def __init__(self, tools: Toolchain | str, source: str, defines: tuple[str, ...], rule: str | None) -> None:
        # The library, or why it can't be had. A failure is remembered too, so that no step waits for it again.
        self._outcome = cache(partial(_load, tools, source, defines, rule))
        self._builder = threading.Thread(target=self._outcome, name="optdsl build")
        # Python starts no thread while it shuts down.
        with contextlib.suppress(RuntimeError):
            self._builder.start()

    def wait(self) -> ctypes.CDLL:
        if self._builder.is_alive():
            self._builder.join()
        built = self._outcome()
        if isinstance(built, str):
            raise BuildError(built)
        return built


_start = cache(Build)


def start(source: str, defines: tuple[str, ...], rule: str | None = None) -> Build:
    """Builds the library for `source` in the background, unless the cache has it. A `rule`'s build is announced."""
    return _start(_found(), source, defines, rule)


def find() -> Toolchain:
    if isinstance(found := _found(), str):
        raise BuildError(found)
    return found


def _found() -> Toolchain | str:
    """The compiler that CC names, or else the system's. OPTDSL_CFLAGS adds flags."""
    return _search(*(os.environ.get(name, "") for name in ("CC", "OPTDSL_CFLAGS", "PATH")))


@cache
def _search(chosen: str, extra: str, path: str) -> Toolchain | str:
    """A toolchain that works, or why there is none."""
    candidates = [_words(chosen)] if chosen.strip() else [["cc"], ["gcc"], ["clang"]]
    problem = f"the C compiler '{chosen}' was not found." if chosen.strip() else "no C compiler was found."
    for name, *arguments in candidates:
        if (program := shutil.which(name)) is None:
            continue
        try:
            identity = f"{os.path.realpath(program)}\n{_run([program, *arguments, '--version'])}"
        except BuildError as error:
            problem = str(error)
            continue
        for tuning in _TUNINGS:
            found = Toolchain((program, *arguments, *_REQUIRED, *tuning, *_words(extra)), identity, extra)
            probe = _load(found, _PROBE, ())
            if not isinstance(probe, str):
                return found
            problem = probe.removesuffix(f" {_ADVICE}")
            if probe.startswith(_NOT_STORED):
                return probe
    # Fall back on the cache alone: a container image may hold the kernels that it needs, and no compiler.
    cached = Toolchain((), f"{problem} {_ADVICE}", extra)
    return cached.identity if isinstance(_load(cached, _PROBE, ()), str) else cached


def _words(text: str) -> list[str]:
    """Splits a command line into words. A program's path stays whole, and on Windows a backslash escapes nothing."""
    if shutil.which(text):
        return [text]
    return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)


def _load(tools: Toolchain | str, source: str, defines: tuple[str, ...], rule: str | None = None) -> ctypes.CDLL | str:
    if isinstance(tools, str):
        return tools
    # The key names the processor, since different machines may share a home folder.
    key = digest(_processor(), tools.extra, *_REQUIRED, *defines, code_digest(source))
    maker = digest(tools.identity, *tools.command) if tools.command else "*"

    def build(output: Path) -> None:
        if rule and tools.command:
            announce(f"C kernels for {rule}")
        compile_to(tools, defines, source, output)

    try:
        return in_cache(partial(library_cache.load, f"{key}-{maker}", build))
    except BuildError as error:
        return f"{error} {_ADVICE}" if tools.command else str(error)
    except OSError as error:
        return f"{_NOT_STORED}: {error}. OPTDSL_CACHE_DIR names another folder for them."


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def compile_to(tools: Toolchain, defines: Sequence[str], source: str, output: Path) -> None:
    if not tools.command:
        raise BuildError(f"the cache lacks these kernels, and {tools.identity}")
    file = output.with_suffix(".c")
    file.write_text(source, encoding="utf-8")
    _run([*tools.command, *defines, f"-I{_HEADERS}", file.name, "-o", output.name, "-lm"], output.parent)


def _run(command: Sequence[str], folder: Path | None = None) -> str:
    # The compiler runs in a session of its own, so that Ctrl-C doesn't end it and pass for a broken compiler.
    run = partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
    try:
        result = run(command, cwd=folder, env=os.environ | {"LC_ALL": "C"}, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run: {error}.") from error
    for code in (errno.ENOSPC, errno.EDQUOT) if result.returncode else ():
        if os.strerror(code) in result.stderr:
            raise OSError(code, os.strerror(code), str(folder))
    if result.returncode:
        raise BuildError(f"{command[0]} failed with status {result.returncode}: {result.stderr.strip()[:2000]}")
    return result.stdout


@cache
def code_digest(source: str) -> str:
    """Identifies a source and the headers. It leaves out comments and blank lines, which change no library."""
    headers = "".join(header.read_text(encoding="utf-8") for header in sorted(_HEADERS.glob("*.h")))
    code = re.sub(r"/\*.*?\*/", " ", headers + source, flags=re.DOTALL)
    return digest(*filter(None, map(str.rstrip, code.splitlines())))


@cache
def _processor() -> str:
    facts = [platform.machine()]
    if sys.platform == "linux" and os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            kinds = ("model name", "flags", "Features", "CPU part", "isa")
            facts += sorted({line for line in lines if line.startswith(kinds)})
    elif sys.platform == "darwin":
        facts.append(_run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]))
    else:
        facts += [platform.processor(), platform.node()]
    return "".join(facts)


@cache
def parallel_entry() -> int | None:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch uses, if it has one.

    The process's own symbols are searched before torch's libraries, since another runtime may have been preloaded.
    """
    folder = Path(torch.__file__).parent / "lib"
    names = [*map(str, folder.glob("libtorch_cpu.*")), *map(str, folder.glob("libiomp5md.dll"))]
    for name in names if sys.platform == "win32" else (None, *names):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(name).GOMP_parallel, ctypes.c_void_p).value
    return None
