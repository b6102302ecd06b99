"""Fills the templates. This is the only importer of Jinja."""

from functools import cache

import jinja2

from optdsl.backends.text import docstring_text, literal
from optdsl.common import resources


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.folder("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=literal, docstring=docstring_text)
    return environment


def render(template: str, /, **values: object) -> str:
    """Fills `templates/<template>.jinja`."""
    return _environment().get_template(f"{template}.jinja").render(values)
