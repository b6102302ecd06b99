"""The user's project: the folder that holds the nearest pyproject.toml."""

import tomllib
from pathlib import Path

from optdsl.common.output import OutputError


def _root(start: Path) -> Path | None:
    return next((folder for folder in (start, *start.parents) if (folder / "pyproject.toml").is_file()), None)


def default_output() -> Path:
    """`out` under `[tool.optdsl]`, taken from the project's root, and otherwise `generated`."""
    root = _root(Path.cwd())
    if root is None:
        return Path("generated")
    file = root / "pyproject.toml"
    try:
        out = tomllib.loads(file.read_text(encoding="utf-8-sig"))["tool"]["optdsl"]["out"]
    except (KeyError, TypeError):
        return Path("generated")
    except ValueError as error:
        raise OutputError(f"{file} is not valid TOML: {error}") from None
    if not isinstance(out, str):
        raise OutputError(f"{file}: 'out' under [tool.optdsl] must be a path in quotes, not {out!r}")
    return Path(out) if root == Path.cwd() else root / out


def spec_label(spec: Path) -> str:
    """How generated files name a spec. It does not depend on where the command ran, so neither do they."""
    folder = spec.parent.resolve()
    return (folder / spec.name).relative_to(_root(folder) or folder).as_posix()
