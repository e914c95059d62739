"""A kernel's source after a user has edited it. Its summary line says which variant plans its launches."""

import codecs
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.gpus import Gpu
from flashgen.kernels.space import variants
from flashgen.kernels.variant import Variant
from flashgen.problem import Problem
from flashgen.reading import PastLimit, read_bytes

_SUMMARY = re.compile(
    r"\b(?P<spec>(?P<dtype>\w+)-d(?P<head_dim>\d{1,9})(?:v(?P<value_dim>\d{1,9}))?-(?P<flags>[\w-]{1,200})); "
    r"(?P<family>\w+)(?P<knobs>(?: \w+=(?:\d{1,9}|true|false))+); (?P<target>sm_\w+)"
)
_SWITCHES = "causal", "alibi", "sinks", "varlen", "kvcache", "backward"
# The source holds neither the window nor the cap, so these stand in until a caller names its own.
_WINDOW, _SOFTCAP = (1023, 0), 50.0
_AGAIN = "write a new file with `flashgen inspect -o NEW.cu`"


@dataclass(frozen=True)
class EditedSource:
    path: str
    text: str
    spec: str  # the class, as far as it is compiled in
    fields: Mapping[str, Any]  # of a Problem of that class, but for its sizes
    group: int  # 1 unless the kernel packs heads
    config: Mapping[str, object]
    target: str

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "EditedSource":
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"source is a {type(path).__name__}: pass the path of a .cu file")
        name, text = os.fspath(path), _read_text(os.fspath(path))
        comments = " ".join(
            re.findall(r"//(.*)", text)
        )  # a formatter may have wrapped the line, or joined it to another
        if (summary := _SUMMARY.search(" ".join(comments.split()))) is None:
            raise ArgumentError(
                f"{name} does not say which kernel it is: put back its second line, which looks like "
                f"`// fp16-d64-causal; mma block_m=64 ...; sm_80`, or {_AGAIN}"
            )
        flags = summary["flags"].split("-")

        def number(prefix: str) -> int | None:
            return next((int(flag[len(prefix) :]) for flag in flags if re.fullmatch(prefix + r"\d{1,9}", flag)), None)

        fields = {
            "dtype": summary["dtype"],
            "head_dim": int(summary["head_dim"]),
            "value_dim": summary["value_dim"] and int(summary["value_dim"]),
            "window": _WINDOW if "window" in flags else None,
            "softcap": _SOFTCAP if "softcap" in flags else 0,
            "mask": next((mask for mask in ("bool", "bias") if mask in flags), None),
            "page_size": number("page"),
            **{switch: switch in flags for switch in _SWITCHES},
        }
        knobs = (setting.split("=") for setting in summary["knobs"].split())
        values = {knob: int(value) if value.isdigit() else value == "true" for knob, value in knobs}
        config = {"family": summary["family"], **values}
        return cls(name, text, summary["spec"], fields, number("g") or 1, config, summary["target"])

    def variant(self, problem: Problem, gpu: Gpu, pins: Mapping[str, object] | None = None) -> Variant:
        """The variant that this is an edit of. `pins` may set the knobs that are not compiled in."""
        if gpu.target != self.target:
            raise ArgumentError(
                f"{self.path} is for {self.target}, and {gpu.name} is {gpu.target}: name a device of that "
                f"architecture, or {_AGAIN} for this one"
            )
        for knob, value in (pins or {}).items():
            if self.config.get(knob, value) != value:
                raise ArgumentError(f"{knob} is compiled into {self.path}, as {self.config[knob]}: do not pin it")
        try:
            variant = variants(problem.rounded_up(), gpu, {**(pins or {}), **self.config})[0]
        except ArgumentError as error:
            raise ArgumentError(f"{self.path} ({self.spec}) cannot serve {problem.spec}: {error}") from None
        if variant.summary.partition(";")[0] != self.spec:
            raise ArgumentError(
                f"{self.path} is a kernel for {self.spec}, and the problem is {problem.spec}: "
                f"use a problem of the file's class, or {_AGAIN} for this one"
            )
        if change := _launch_change(variant.source, self.text):
            line, what = change
            raise ArgumentError(
                f"{self.path}{f':{line}' if line else ''}: {what}, and the launch depends on that: undo the change, "
                f"or {_AGAIN} (--set changes a knob)"
            )
        return variant

    def located(self, report: object) -> str:
        """What NVRTC or the emulator said, with each line as FILE:LINE."""
        places = r"\blines? (\d+(?:(?: >|,| and) \d+)*)|\bkernel\.cu\((\d+)\)"
        return re.sub(places, lambda found: re.sub(r"\d+", self._place, found[1] or found[2]), str(report))

    def _place(self, line: re.Match[str]) -> str:
        return f"{self.path}:{line[0]}"


def _read_text(path: str) -> str:
    """Whatever an editor did to the encoding and the line ends, the lines keep their numbers."""
    if "\n" in path or "\0" in path:
        raise ArgumentError("source is not a path: write the text to a .cu file, and pass that file's path")
    try:
        data = read_bytes(Path(path))
    except PastLimit as error:
        raise ArgumentError(f"{path} is {error} for a source: name a file from `flashgen inspect -o`") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path} ({error.strerror}): name a file from `flashgen inspect -o`") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig", errors="replace"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ArgumentError(
            f"{path}:{line}: there is a NUL byte, at which NVRTC would stop reading: "
            "remove it, or name a .cu file that is saved as UTF-8"
        )
    return text


def _launch_change(original: str, edited: str) -> tuple[int, str] | None:
    """The first thing that the host's arithmetic takes for granted and the edit has changed, and its line, if any."""
    before, after = _without_comments(original), _without_comments(edited)

    def line(match: re.Match[str]) -> int:
        return after.count("\n", 0, match.start()) + 1

    # The numbers that come from the variant stand before Params. One that the edit no longer uses may go.
    for statement in re.findall(r"^constexpr int (.*?);", before.partition("struct Params")[0], re.MULTILINE):
        for name, value in re.findall(r"(\w+) = (\d+)\s*(?:,|$)", statement):
            found = re.search(rf"^constexpr\b[^;]*?\b{name}\s*=\s*([^,;]*)", after, re.MULTILINE)
            if found and found[1].strip() != value:
                return line(found), f"{name} is {found[1].strip()} where flashgen wrote {value}"
    for name in re.findall(r"struct (Params|\w*Strides) \{", before):
        old, new = (re.search(rf"struct\s+{name}\s*\{{([^}}]*)", text) for text in (before, after))
        if old and (new is None or _tokens(new[1]) != _tokens(old[1])):
            return line(new) if new else 0, f"struct {name} is not as flashgen wrote it"
    entries = _entries(after)
    for name, old in _entries(before).items():
        if name not in entries:
            return 0, f'there is no extern "C" kernel named {name}'
        if entries[name][2].count(",") != old[2].count(","):
            return line(entries[name]), f"{name} takes other parameters than flashgen gave it"
    return None


def _without_comments(source: str) -> str:
    return re.sub(r"//[^\n]*|/\*.*?(?:\*/|\Z)", lambda comment: "\n" * comment[0].count("\n"), source, flags=re.DOTALL)


def _tokens(code: str) -> list[str]:
    return re.findall(r"\w+|\S", code)


def _entries(source: str) -> dict[str, re.Match[str]]:
    """Each kernel's name and parameters, which are the last parentheses before its body."""
    pattern = r'extern\s+"C"\s+__global__[^{;]*?\b(\w+)\s*\(([^(){;]*)\)\s*\{'
    return {match[1]: match for match in re.finditer(pattern, source)}
