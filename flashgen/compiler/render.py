"""Jinja is set up here so that a mistake in a template is an error and never a silently different kernel."""

import functools

import jinja2

from flashgen.resources import TEMPLATES


def _operands(first: int, count: int) -> str:
    """Returns a braced PTX operand list, which Jinja would read as a tag if it were written out."""
    return "{" + ", ".join(f"%{index}" for index in range(first, first + count)) + "}"


def _as_c(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_as_c,
    )
    environment.globals["operands"] = _operands
    return environment


def render(template: str, **values: object) -> str:
    """Returns the rendered text of a file under templates/."""
    return _environment().get_template(template).render(values)
