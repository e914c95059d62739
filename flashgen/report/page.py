"""Renders the report as an HTML page or as JSON."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from flashgen.cache import Cache, files
from flashgen.report import charts
from flashgen.report.history import History, label
from flashgen.report.sources import Source, Sources, highlight
from flashgen.resources import TEMPLATES
from flashgen.version import __version__

MAX_SHIPPED_SECTIONS = 12
MAX_SOURCES = 48  # each takes some 60 kB


class Section(NamedTuple):
    number: int
    history: History
    source: Source | None
    source_at: int  # the first section with this source, which is the one that prints it


def render_page(cache: Cache, found: Sequence[History], warnings: Sequence[str]) -> bytes:
    """Returns the page.

    The user's searches get a section each. Shipped winners get a row, unless they are few and alone.
    """
    own, shipped = ([history for history in found if history.shipped == place] for place in (False, True))
    if not own and len(shipped) <= MAX_SHIPPED_SECTIONS:
        own, shipped = shipped, []
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(label=label, setting=charts.setting, highlight=highlight, ms="{:.4g} ms".format)
    environment.filters["percent"] = _percent
    environment.globals.update(charts=charts)
    page = environment.get_template("page.html.jinja").render(
        sections=_sections(cache, own), shipped=shipped, warnings=warnings, cache=cache.path, version=__version__
    )
    return _with_checksum(page.encode(errors="backslashreplace"))  # a file's name need not be valid Unicode


def is_unedited_page(path: Path) -> bool:
    page = files.read(path) or b""
    return page == _with_checksum(page.rpartition(b"<!--")[0])


def _with_checksum(page: bytes) -> bytes:
    return page + f"<!-- SHA-256 of the text above: {hashlib.sha256(page).hexdigest()} -->\n".encode()


def _sections(cache: Cache, shown: Sequence[History]) -> list[Section]:
    sources, sections = Sources(cache), []
    printed: dict[str, int] = {}
    for number, history in enumerate(shown, 1):
        source = None
        if history.winner and len(printed) < MAX_SOURCES:
            source = sources.of(history.winner)
        elif history.winner:
            source = Source("", f"A page holds {MAX_SOURCES} sources. To see this one, give its problem's options.")
        at = printed.setdefault(source.text, number) if source and source.text else number
        sections.append(Section(number, history, source, at))
    return sections


def _percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:,.0%}"


def as_json(history: History) -> dict[str, Any]:
    """Returns a history as JSON data. Its times are measured or estimated, as `origin` says."""
    found = {
        "title": history.title,
        "gpu": history.gpu,
        "origin": history.origin,
        "place": "shipped" if history.shipped else "cache",
        "files": [str(path) for path in history.paths],
        "winner": history.winner and history.winner.to_json(),
        "trials": [dataclasses.asdict(trial) for trial in history.trials],
        "knobs": [effect._asdict() for effect in charts.effects(history.leading_family)],
        "notes": history.notes,
    }
    return {key: _finite(value) for key, value in found.items()}


def _finite(value: object) -> object:
    """Replaces infinity, which is a rejected trial's time, and NaN with None, because JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
