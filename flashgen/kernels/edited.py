"""Reading a kernel's source after a user has edited it. Nothing here looks at today's templates."""

import codecs
import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flashgen.errors import ArgumentError
from flashgen.gpus import Gpu
from flashgen.kernels import old_sources
from flashgen.kernels.edited_variant import (
    REMEDY,
    EditedVariant,
    SourceLaunch,
    SourceParams,
    edited_variant,
    launch_changed,
)
from flashgen.kernels.launch_info import (
    LAUNCH_VERSION,
    LaunchInfo,
    Structs,
    head_checksum,
    param_structs,
    params_checksum,
    without_comments,
)
from flashgen.kernels.space import family_table
from flashgen.kernels.variant import Variant
from flashgen.problem import Problem
from flashgen.reading import PastLimit, read_bytes
from flashgen.scalars import shown
from flashgen.spec.attention import AttentionSpec, digests_in

_SUMMARY = re.compile(
    r"\b(?P<spec>\w+-d\d[\w-]{1,200}); "
    r"(?P<family>\w+)(?P<knobs>(?: \w+=(?:\d{1,9}|true|false))+); (?P<target>sm_\d{2,3}[af]?)\b"
)
_LAUNCH = re.compile(
    r"\blaunch v(?P<version>\d{1,9}):(?= threads=)"
    r"(?: (?P<info>(?:\w+=\d{1,9}(?:,\d{1,9}){0,9}[ ;]){1,40}) checksums (?P<head>\w+) (?P<params>\w+))?"
)
# A knob may have a value that today's family no longer lists, within these limits.
_TILE_SIZES, _COUNTS = range(8, 257, 8), range(1, 9)


@dataclass(frozen=True)
class EditedSource:
    path: str
    text: str
    spec_name: str  # as the file spells it
    spec: AttentionSpec  # as it is compiled in: with padded head dims, a group of 1 unless it is packed, no functions
    config: Mapping[str, object]
    target: str

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "EditedSource":
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"source is a {type(path).__name__}: pass the path of a .cu file")
        name, text = os.fspath(path), _read_text(os.fspath(path))
        if (summary := _SUMMARY.search(_comments(text))) is None:
            raise ArgumentError(
                f"{name} does not say which kernel it is: put back its second line, which looks like "
                f"`// fp16-d64-causal; mma block_m=64 ...; sm_80`, or {REMEDY}"
            )
        try:
            spec = AttentionSpec.parse(summary["spec"])
        except ValueError as error:
            raise ArgumentError(f"{name}: {error}: correct its second line, or {REMEDY}") from None
        knobs = (setting.split("=") for setting in summary["knobs"].split())
        values = {knob: int(value) if value.isdigit() else value == "true" for knob, value in knobs}
        config = {"family": summary["family"], **values}
        return cls(name, text, summary["spec"], spec, config, summary["target"])

    @property
    def digests(self) -> dict[str, str]:
        """The digests of its functions, by their fields. Their graphs come with the problem."""
        return digests_in(self.spec_name)

    def runs_on(self, gpu: Gpu) -> bool:
        """Returns whether the GPU has the target's compute capability: a B200 runs both sm_100 and sm_100a."""
        return self.target.rstrip("af") == f"sm_{gpu.capability}"

    def variant(self, problem: Problem, gpu: Gpu, pins: Mapping[str, object] | None = None) -> EditedVariant:
        """Returns the variant that launches this source. `pins` may set the knobs that are not compiled in."""
        if not self.runs_on(gpu):
            raise ArgumentError(
                f"{self.path} is for {self.target}, and {gpu.name} is {gpu.target}: name a device of that "
                f"architecture, or {REMEDY} for this one"
            )
        family = family_table(self.spec).get(str(self.config["family"]))
        if family is None:
            raise ArgumentError(f"{self.path}: there is no kernel family {shown(self.config['family'])}: {REMEDY}")
        if problem.backward != self.spec.backward or self.digests != digests_in(str(problem.spec)):
            raise self._other_class(problem)
        knobs, launch = self._knobs(family, problem), self._launch()
        if launch.info.smem_bytes > gpu.sm.shared_per_block:
            raise ArgumentError(f"{self.path} needs more shared memory than {gpu.name} gives a block: {REMEDY}")
        variant = edited_variant(family, {"gpu": gpu, "spec": problem.spec, **knobs, "edit": launch})
        if self.spec != problem.spec._replace(
            head_dim=variant.width,
            value_dim=variant.value_width,
            group=variant.packed_heads,
            score_mod=None,
            mask_mod=None,
        ):
            raise self._other_class(problem)
        splits = self._splits(variant, pins or {})
        try:
            candidates, bucket = (dataclasses.replace(variant, splits=count) for count in splits), problem.rounded_up()
            return min(candidates, key=lambda candidate: (not candidate.suits(bucket), candidate.estimate(bucket).ms))
        except (ArithmeticError, LookupError, ValueError):
            raise launch_changed(self.path, "the knobs in its first comment do not fit together") from None

    def _other_class(self, problem: Problem) -> ArgumentError:
        return ArgumentError(
            f"{self.path} is a kernel for {self.spec_name}, and the problem is {problem.spec}: "
            f"use a problem of the file's class, or {REMEDY} for this one"
        )

    def _knobs(self, family: type[Variant], problem: Problem) -> dict[str, object]:
        """Returns a value for each knob that the family has today. One that is newer than the source has its first."""
        space = family.space_for(problem.spec)
        for knob, value in self.config.items():
            limits = _TILE_SIZES if knob in ("block_m", "block_n") else (0, *_COUNTS)
            if knob != "family" and value not in (*limits, *space.get(knob, ())):
                raise launch_changed(self.path, f"{knob}={shown(value)} is out of range")
        return {knob: self.config.get(knob, values[0]) for knob, values in space.items() if knob != "splits"}

    def _splits(self, variant: Variant, pins: Mapping[str, object]) -> list[int]:
        """Returns the split counts that the pins allow. No other knob can move."""
        compiled = {**variant.config, **self.config}
        for knob, value in pins.items():
            if knob not in compiled:
                raise ArgumentError(f"{self.path} has no knob {shown(knob)}: its knobs are {', '.join(compiled)}")
            if knob != "splits" and compiled[knob] != value:
                raise ArgumentError(f"{knob} is compiled into {self.path}, as {compiled[knob]}: do not pin it")
        allowed, pinned = variant.split_counts, pins.get("splits")
        if "splits" in pins and (pinned not in allowed or isinstance(pinned, bool)):
            counts = ", ".join(map(str, allowed))
            raise ArgumentError(f"splits={shown(pinned)} is not a value for {self.path}: use one of {counts}")
        return [count for count in allowed if pinned in (None, count)]

    def _launch(self) -> SourceLaunch:
        code, comments = without_comments(self.text), _comments(self.text)
        structs, stated = param_structs(code), _LAUNCH.search(comments)
        if stated and int(stated["version"]) != LAUNCH_VERSION:
            raise ArgumentError(f"{self.path} was written by a newer flashgen: upgrade, or {REMEDY}")
        self._check_constants(code, self.config)
        try:
            info = self._stated_info(stated, comments) if stated else old_sources.launch_info(self.spec, self.config)
            info.check()
        except (ArithmeticError, LookupError, ValueError):
            raise launch_changed(self.path, "its first comment is not as flashgen wrote it") from None
        self._check_constants(code, {"threads": info.threads})
        size = re.search(r"\bSMEM_BYTES\s*=\s*(\d{1,9})\s*[,;]", code)
        if stated and size and int(size[1]) != info.smem_bytes:  # the static asserts rest on it
            place = self._place_of(code, size.start())
            raise launch_changed(place, f"SMEM_BYTES is {size[1]} where the launch has {info.smem_bytes}")
        self._check_structs(code, structs, stated["params"] if stated else None)

        members = [
            member._replace(name=old_sources.RENAMED.get(member.name, member.name)) for member in structs["Params"]
        ]
        buffers = tuple(name for kind, name in members if kind == "*")
        params = SourceParams(self.path, buffers, tuple(members[len(buffers) :]))
        return SourceLaunch(self.text, self.target, info, params)

    def _stated_info(self, stated: re.Match[str], comments: str) -> LaunchInfo:
        summary, text = _SUMMARY.search(comments), (stated["info"] or "").removesuffix(";")
        if summary is None or head_checksum(summary[0], text) != stated["head"]:
            raise ValueError("the checksum differs")
        return LaunchInfo.parse(text)

    def _check_constants(self, code: str, settings: Mapping[str, object]) -> None:
        """A number above Params must agree with the setting of its name. The correctness check judges all others."""
        for statement in re.finditer(r"^constexpr\b[^;]*", re.split(r"\bstruct\s+Params\b", code)[0], re.MULTILINE):
            for name, value in re.findall(r"\b([A-Z_]+)\s*=\s*(\d{1,9})\s*(?:,|\Z)", statement[0]):
                if int(value) != settings.get(name.lower(), int(value)):
                    place = self._place_of(code, statement.start())
                    raise launch_changed(place, f"{name} is {value} where flashgen wrote {settings[name.lower()]}")

    def _check_structs(self, code: str, structs: Structs, checksum: str | None) -> None:
        pointers = [kind == "*" for kind, _ in structs["Params"]]
        intact = params_checksum(structs) == checksum if checksum else old_sources.is_released(structs)
        if not (intact and pointers and pointers == sorted(pointers, reverse=True)):  # the pointers are packed first
            found = re.search(r"\bstruct\s+Params\b", code)
            place = self._place_of(code, found.start()) if found else self.path
            raise launch_changed(place, "struct Params, or a struct in it, is not as flashgen wrote it")

    def _place_of(self, code: str, offset: int) -> str:
        line = code.count("\n", 0, offset) + 1
        return f"{self.path}:{line}"

    def located(self, report: object) -> str:
        """Returns a message from NVRTC or the emulator, with each line number written as FILE:LINE."""
        places = r"\blines? (\d+(?:(?: >|,| and) \d+)*)|\bkernel\.cu\((\d+)\)"
        return re.sub(places, lambda found: re.sub(r"\d+", self._place, found[1] or found[2]), str(report))

    def _place(self, line: re.Match[str]) -> str:
        return f"{self.path}:{line[0]}"


def _read_text(path: str) -> str:
    """Returns the text with plain line ends. The lines keep their numbers."""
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


def _comments(text: str) -> str:
    """Returns all line comments as one line, because a formatter may have wrapped or joined them."""
    return " ".join(" ".join(re.findall(r"//(.*)", text)).split())
