"""On-off settings from the environment."""

import os

from flashgen.errors import ArgumentError

SWITCH_WORDS = {**dict.fromkeys(("1", "true", "yes", "on"), True), **dict.fromkeys(("0", "false", "no", "off"), False)}


def switch(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in SWITCH_WORDS:
        raise ArgumentError(f"{name} is {value[:40]!r}: set it to 1 or 0")
    return SWITCH_WORDS.get(value, default)
