"""Reading files and JSON within limits, so that a wrong or damaged file costs little time and memory."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 16 * 2**20  # of a source or a JSON file
MAX_JSON_DEPTH = 64

_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{}]+')
_DEPTH_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}


class PastLimit(ValueError):
    """The message states the limit, and follows the words "the file is"."""


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Raises OSError or PastLimit. A pipe or a device states no size, so the bytes are counted as they come."""
    with path.open("rb") as file:
        stated = os.fstat(file.fileno()).st_size
        _require_size(stated, limit)
        data = file.read(stated + 1)  # asking for the limit would allocate that much for every small file
        if len(data) > stated:
            data += file.read(limit + 1 - len(data))
    _require_size(len(data), limit)
    return data


def parse_json(text: bytes | str, limit: int = MAX_TEXT_BYTES, errors: str = "strict") -> Any:
    """`json.loads`, which also raises PastLimit. No later walk of the result can then run out of stack."""
    _require_size(len(text), limit)
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), errors)  # as `json.loads` does, but the depth is checked first
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        steps = map(_DEPTH_STEPS.__getitem__, _ALL_BUT_BRACKETS.sub("", text))
        if max(itertools.accumulate(steps, initial=0)) > MAX_JSON_DEPTH:
            raise PastLimit(f"nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    return json.loads(text)


def _require_size(nbytes: int, limit: int) -> None:
    if nbytes > limit:
        raise PastLimit(f"larger than the limit of {limit / 2**20:g} MiB")
