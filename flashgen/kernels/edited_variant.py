"""The variant of an edited source: today's planner, with the figures and the Params that the source gives."""

import dataclasses
import functools
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from flashgen.errors import ArgumentError
from flashgen.kernels.launch_info import LaunchInfo, StructMember
from flashgen.kernels.old_sources import RENAMED
from flashgen.kernels.params import SCALAR_CODES
from flashgen.kernels.splitting import Balancing
from flashgen.kernels.variant import Space, Variant
from flashgen.launch import Launch, Scalar, Schedule

REMEDY = "write a new file with `flashgen inspect -o NEW.cu`"
_TENSOR_MAP_BYTES = 128


class SourceParams(NamedTuple):
    """The Params that a source declares, under today's names. It takes the place of the family's own."""

    path: str
    buffers: tuple[str, ...]
    members: tuple[StructMember, ...]  # those after the pointers

    def scalars(self, values: Mapping[str, Any]) -> tuple[Scalar, ...]:
        packed = []
        for kind, name in self.members:
            if name not in values:
                raise ArgumentError(f"{self.path}: flashgen has no value for {name} in struct Params: {REMEDY}")
            numbers = [values[name]] if kind in SCALAR_CODES else values[name]  # any other type holds strides
            packed += [Scalar(name, SCALAR_CODES.get(kind, "q"), number) for number in numbers]
        return tuple(packed)


class EntryPoint(NamedTuple):
    name: str
    parameter_bytes: tuple[int, ...]  # 0 for a parameter that is no struct


class SourceLaunch(NamedTuple):
    """All that a source says about its launch."""

    text: str
    target: str
    info: LaunchInfo
    params: SourceParams
    entries: tuple[EntryPoint, ...] | None = None  # known once it is compiled

    def compiled(self, ptx: str) -> "SourceLaunch":
        """Returns a copy that knows the entry points which the compiler made."""
        entries = (
            EntryPoint(name, tuple(int(size or 0) for size in re.findall(r"\.param\b[^,[]*\[?(\d*)", parameters)))
            for name, parameters in re.findall(r"\.entry\s+(\w+)\s*\(([^)]*)", ptx)
        )
        return self._replace(entries=tuple(entries))

    def adapt(self, launch: Launch) -> Launch:
        """Returns a planned launch as this source needs it. Only the main kernels have dynamic shared memory."""
        maps = tuple(
            planned._replace(box=(swizzle // planned.itemsize, rows, *planned.box[2:]), swizzle=swizzle)
            for planned, rows, swizzle in zip(launch.maps, self.info.tma_rows, self.info.tma_swizzle, strict=False)
        )
        threads = self.info.threads if launch.shared_bytes else launch.threads
        launch = dataclasses.replace(launch, threads=threads, maps=maps)
        if launch.counters and not self.info.resets_counters:  # its one counter is then scratch that a memset clears
            (nbytes,) = launch.counters.values()
            launch = dataclasses.replace(launch, counters={}, zeroed_bytes=nbytes)
        return dataclasses.replace(launch, entry=self._entry_name(launch))

    def _entry_name(self, launch: Launch) -> str:
        """Returns the source's name for a launch's entry point, whose parameters must have the sizes that it packs."""
        if self.entries is None:
            return launch.entry
        entry = next((entry for entry in self.entries if RENAMED.get(entry.name, entry.name) == launch.entry), None)
        if entry is None:
            raise launch_changed(self.params.path, f'there is no extern "C" kernel named {launch.entry}')
        codes = "Q" * len(self.params.buffers) + "".join(scalar.code for scalar in launch.scalars)
        if entry.parameter_bytes != (*[_TENSOR_MAP_BYTES] * len(launch.maps), struct.calcsize(f"@{codes}0q")):
            raise launch_changed(self.params.path, f"{entry.name} takes other parameters than flashgen gave it")
        return entry.name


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
    dtypes = property(lambda self: self.spec.dtypes)  # it may run FP8 products where today's template widens
    params = property(lambda self: self.edit.params)
    shared_bytes = property(lambda self: self.edit.info.smem_bytes)
    alignment = property(lambda self: self.edit.info.alignment)
    packs_heads = property(lambda self: self.edit.info.packs_gqa)
    splits_kv = property(lambda self: self.edit.info.can_split and not self.spec.backward)
    balances = property(lambda self: bool(self.edit.info.balancing))
    balancing = property(lambda self: Balancing(*self.edit.info.balancing))
    chains_launches = property(lambda self: self.edit.info.chains_launches)
    fuses_lists = property(lambda self: self.edit.info.fuses_lists)
    scales_before_softmax = property(lambda self: not self.edit.info.log2_scale)
    dq_floats = property(lambda self: self.edit.info.dq_accum_floats)
    stats_bytes = property(lambda self: self.edit.info.row_stats_bytes)
    dq_writers = property(lambda self: self.edit.info.dq_semaphores)

    @property
    def mapped(self) -> tuple[str, ...]:
        """Returns the tensors that have no pointer in the source's Params, and so a tensor map."""
        return tuple(name for name in ("q", "k", "v", "out") if name not in self.edit.params.buffers)

    @property
    def knobs(self) -> Space:
        knobs = super().knobs
        return {**knobs, "splits": (1,)} if "splits" in knobs and not self.edit.info.can_split else knobs

    def schedule(self, problem: Any, call: Any) -> Schedule:
        planned = super().schedule(problem, call)  # type: ignore[safe-super]  # the family's
        scratch = planned.scratch if self.edit.info.resets_counters else {**planned.counters, **planned.scratch}
        return Schedule(tuple(map(self.edit.adapt, planned.launches)), scratch)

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
