"""The variant of an edited source: today's planner, with the figures and the Params that the source gives."""

import dataclasses
import functools
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

from flashgen.errors import ArgumentError
from flashgen.kernels.launch_info import LaunchInfo, Member
from flashgen.kernels.variant import Space, Variant
from flashgen.launch import Launch, Scalar, Schedule

REMEDY = "write a new file with `flashgen inspect -o NEW.cu`"
SCALAR_CODES: dict[str, Literal["i", "q", "f"]] = {"int": "i", "i64": "q", "float": "f"}
_TENSOR_MAP_BYTES = 128


class SourceParams(NamedTuple):
    """The Params that a source declares, under today's names. It takes the place of the family's own."""

    path: str
    buffers: tuple[str, ...]
    members: tuple[Member, ...]  # those after the pointers

    def scalars(self, values: Mapping[str, Any]) -> tuple[Scalar, ...]:
        packed = []
        for kind, name in self.members:
            if name not in values:
                raise ArgumentError(f"{self.path}: flashgen has no value for {name} in struct Params: {REMEDY}")
            numbers = [values[name]] if kind in SCALAR_CODES else values[name]  # any other type holds strides
            packed += [Scalar(name, SCALAR_CODES.get(kind, "q"), number) for number in numbers]
        return tuple(packed)


@dataclass(frozen=True)
class SourceLaunch:
    """All that a source says about its launch."""

    text: str
    target: str
    info: LaunchInfo
    params: SourceParams
    old_names: Mapping[str, str] = dataclasses.field(hash=False)  # the source's name for each of today's, if it differs
    ptx: str = ""  # once it is compiled

    def adapt(self, launch: Launch) -> Launch:
        """Returns a planned launch as this source needs it. Only the main kernels have dynamic shared memory."""
        info, entry = self.info, self.old_names.get(launch.entry, launch.entry)
        maps = tuple(
            planned._replace(box=(swizzle // planned.itemsize, rows, *planned.box[2:]), swizzle=swizzle)
            for planned, rows, swizzle in zip(launch.maps, info.tma_rows, info.tma_swizzle, strict=False)
        )
        threads = info.threads if launch.shared_bytes else launch.threads
        adapted = dataclasses.replace(launch, entry=entry, threads=threads, maps=maps)
        if self.ptx:
            self._check_entry(adapted)
        return adapted

    def _check_entry(self, launch: Launch) -> None:
        """The compiler has the last word on an entry point's name and on the sizes of its parameters."""
        codes = "Q" * (len(launch.buffers) - len(launch.maps)) + "".join(scalar.code for scalar in launch.scalars)
        expected = [_TENSOR_MAP_BYTES] * len(launch.maps) + [struct.calcsize(f"@{codes}0q")]
        entry = re.search(rf"\.entry\s+{launch.entry}\s*\(([^)]*)", self.ptx)
        if entry is None:
            raise launch_changed(self.params.path, f'there is no extern "C" kernel named {launch.entry}')
        if re.findall(r"\.param\b[^,[]*\[?(\d*)", entry[1]) != list(map(str, expected)):
            raise launch_changed(self.params.path, f"{launch.entry} takes other parameters than flashgen gave it")


def launch_changed(place: str, what: str) -> ArgumentError:
    return ArgumentError(
        f"{place}: {what}, and the launch depends on that: undo the change, or {REMEDY} (--set changes a knob)"
    )


@dataclass(frozen=True, kw_only=True)
class EditedVariant(Variant):
    """It is mixed in before a family. Each property replaces one that the family works out from today's template."""

    edit: SourceLaunch = dataclasses.field(repr=False)

    source = property(lambda self: self.edit.text)
    target = property(lambda self: self.edit.target)
    params = property(lambda self: self.edit.params)
    shared_bytes = property(lambda self: self.edit.info.smem_bytes)
    alignment = property(lambda self: self.edit.info.alignment)
    pack = property(lambda self: self.spec.group if self.edit.info.packs_gqa else 1)
    logits = property(lambda self: not self.edit.info.log2_scale)
    dq_floats = property(lambda self: self.edit.info.dq_accum_floats)
    stats_bytes = property(lambda self: self.edit.info.row_stats_bytes)
    adders = property(lambda self: self.edit.info.dq_semaphores)

    @property
    def knobs(self) -> Space:
        return {knob: values for knob, values in super().knobs.items() if knob != "splits" or self.edit.info.can_split}

    def schedule(self, problem: Any, call: Any) -> Schedule:
        planned = super().schedule(problem, call)
        return dataclasses.replace(planned, launches=tuple(map(self.edit.adapt, planned.launches)))

    def __reduce__(self) -> tuple[Any, ...]:
        """The check runs in another process, which must make the mixed class for itself."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return edited_variant, (type(self).__bases__[1], values)


def edited_variant(family: type[Variant], values: Mapping[str, Any]) -> EditedVariant:
    return _mixed_class(family)(**values)


@functools.cache
def _mixed_class(family: type[Variant]) -> type[EditedVariant]:
    mixed = type(f"Edited{family.__name__}", (EditedVariant, family), {})
    return cast(type[EditedVariant], dataclass(frozen=True, kw_only=True)(mixed))
