"""Parses the values of command-line options."""

import re

from flashgen.errors import ArgumentError
from flashgen.problem import Window
from flashgen.scalars import shown
from flashgen.settings import SWITCH_WORDS
from flashgen.spec.features import OPTIONS

_MULTIPLES = {"": 1, "k": 2**10, "m": 2**20}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_OFF = ("none", "off")
_QUANTITY = re.compile(r"(\d{1,30}(?:\.\d{1,9})?) ?([a-z]*)")


def items(text: str) -> list[str]:
    """Splits a comma-separated list."""
    return [item.strip() for item in text.split(",") if item.strip()] or [""]


def size(option: str, text: str) -> int:
    """Parses a count such as 512, 8k or 1.5k, where k is 1024."""
    match = _QUANTITY.fullmatch(text.lower().replace("_", ""))
    value = float(match[1]) * _MULTIPLES[match[2]] if match and match[2] in _MULTIPLES else 0.0
    if re.fullmatch(r"0\d\d", text):
        raise ArgumentError(f"{option} has the item {shown(text)}: commas separate values, so write 4096 and not 4,096")
    if value < 1 or not value.is_integer():
        raise ArgumentError(f"{option} is {shown(text)}: it must be a whole number of 1 or more, such as 64 or 8k")
    return int(value)


def sizes(option: str, text: str | None) -> list[int]:
    return [] if text is None else list(dict.fromkeys(size(option, item) for item in items(text)))


def optional_size(option: str, text: str) -> int | None:
    return None if text.lower() in _OFF else size(option, text)


def window(option: str, text: str) -> Window | None:
    """Parses a window. W means the last W keys, the query's own included, and LEFT:RIGHT is as a call takes it."""
    if text.lower() in (*_OFF, "-1"):
        return None

    def side(part: str) -> int:
        return int(part or -1) if part in ("", "-1", "0") else size(option, part)

    try:
        if ":" not in text:
            return size(option, text) - 1, 0
        left, _, right = text.partition(":")
        return side(left.strip()), side(right.strip())
    except ArgumentError:
        raise ArgumentError(
            f"{option} has {shown(text)}: give the keys in it, such as 4096 or 4k, or LEFT:RIGHT with -1 for no limit"
        ) from None


def feature_option(option: str, text: str) -> float:
    """Returns the number that sets a feature, or 0 to turn it off."""
    arg = OPTIONS[option.removeprefix("--").replace("-", "_")]
    try:
        value = 0.0 if text.lower() in _OFF else float(text)
    except ValueError:
        raise ArgumentError(f"{option} is {shown(text)}: it must be a number, such as {arg.default:g}") from None
    return arg.parse(value)


def mask(option: str, text: str) -> str | None:
    if text.lower() not in ("bool", "bias", *_OFF):
        raise ArgumentError(f"{option} is {shown(text)}: use bool, bias or none")
    return None if text.lower() in _OFF else text.lower()


def seconds(option: str, text: str) -> float:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _SECONDS or not float(match[1]):
        raise ArgumentError(f"{option} is {shown(text)}: give a time such as 90s, 5m or 1h")
    return float(match[1]) * _SECONDS[match[2]]


def pins(settings: list[str] | None) -> dict[str, object]:
    """Parses `--set knob=value`, which may be repeated or hold a list."""
    knobs: dict[str, object] = {}
    for setting in (item for text in settings or () for item in items(text)):
        knob, equals, value = (part.strip().lower() for part in setting.partition("="))
        if not (knob and equals and value):
            raise ArgumentError(f"--set is {shown(setting)}: write knob=value, such as block_m=64")
        is_number = re.fullmatch(r"-?[0-9]{1,18}", value)
        knobs[knob.replace("-", "_")] = int(value) if is_number else SWITCH_WORDS.get(value, value)
    return knobs
