"""The launcher's two C functions, which are written by running Python's own planning code on symbols."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from flashgen.arithmetic import ceil_div, maximum, maybe_nonzero, named, select
from flashgen.devices.tensor_maps import driver_codes
from flashgen.export.arguments import Arguments
from flashgen.export.arrays import MAX_STRIDE, Arrays
from flashgen.export.program import CProgram
from flashgen.export.symbols import HUGE, Level, Symbol
from flashgen.kernels import Strides, Variant
from flashgen.kernels.append import APPEND_TENSORS, plan_plain_append
from flashgen.kernels.call import FEWEST_SMS
from flashgen.kernels.copy import plan_empty_gradients, plan_empty_lse, plan_zeros
from flashgen.launch import Launch, Schedule
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.dtypes import storage_of

_C_TYPES = {"i": "int32_t", "q": "int64_t", "f": "float"}
_MINUS_INFINITY = 0xFF800000


class CMember(NamedTuple):
    """One member of a parameter struct. A member that holds strides has several values."""

    name: str
    type: str
    values: list[Any]


class CStruct(NamedTuple):
    type: str
    name: str
    pointers: list[str]
    members: list[CMember]


class Fill(NamedTuple):
    pointer: str
    word: int
    words: Any


class CLaunch(NamedTuple):
    launch: Launch
    own: bool  # whether its kernel is in the attention binary, and not in that of the copies
    params: CStruct
    maps: list[Any]  # for each: its pointer, the map, and the driver's enums
    fill: Fill | None
    dependent: Any  # whether it may overlap the launch before it


def addressable(variant: Variant) -> Any:
    """Returns the condition of the C function of this name, or True if the kernel takes any strides."""
    given = CProgram().given
    strides = Strides(*(given(f"stride.{axis}", "int64_t", -MAX_STRIDE, MAX_STRIDE) for axis in Strides._fields))
    return variant.can_address(strides, *(given(size, "int64_t", 1, MAX_SIZE) for size in ("rows", "heads", "batch")))


class CFunction:
    """What one C function does: its checks, its scratch, the words that it fills, and then its launches."""

    def __init__(self, variant: Variant, example: Problem, filled: bool) -> None:
        self._arguments = arguments = Arguments(variant, example, filled)
        self._arrays, self.program = Arrays(arguments), arguments.program
        self.structs: dict[object, CStruct] = {}  # launches with the same values share one
        self.steps: list[CLaunch] = []
        self.fills: list[Fill] = []
        self._any_launched: Any = False

        self._check_sm_margin()
        copies = [*self._append()]
        schedule = self._attend() if filled else Schedule((), {})
        copies += () if filled else self._clear_gradients() if example.backward else self._clear()
        # A caller's workspace may hold anything, so counters lie there and are cleared before the first launch.
        counters = schedule.counters
        schedule = Schedule(schedule.launches, {**schedule.scratch, **counters})
        sizes = [named(f"{name}_bytes", size) for name, size in schedule.scratch.items()]
        *offsets, total = schedule.offsets()
        self._variables = {name: self.program.variable(name) for name in schedule.scratch}
        self.fills += [Fill(self._variables[name], 0, ceil_div(nbytes, 4)) for name, nbytes in counters.items()]
        self.scratch = {
            self._variables[name]: (named(f"{name}_offset", offset), size)
            for name, offset, size in zip(schedule.scratch, offsets, sizes, strict=True)
        }
        self.workspace_bytes = named("workspace_bytes", total)
        self.program.refuse(total > HUGE - 1, "no GPU can hold this call's workspace: split the batch")
        for own, launches in (False, copies), (True, schedule.launches):
            self.steps += [self._step(launch, own) for launch in launches]

    def _check_sm_margin(self) -> None:
        if (margin := self._arguments.numbers.get("sm_margin")) is not None:
            sms = self._arguments.variant.gpu.sms
            most = maximum(sms - FEWEST_SMS, 0)
            message = "sm_margin is {}, and the GPU has {} SMs: pass 0 to {}"
            self.program.refuse(margin > most, message, margin, sms, most, status="ARGUMENT")

    def _attend(self) -> Schedule:
        variant, call = self._arguments.variant, self._arrays.call()
        for name, array in self._arrays.items():
            if array.tensor and name not in ("new_k", "new_v") and addressable(variant) is not True:
                form = f"!addressable(a->{array.stride_field}, {{}}, {{}}, {{}})"
                unfit = self.program.make(form, self._arrays.view(name).shape[:3], Level.ATOM, "bool", (False, True))
                self.program.refuse(
                    unfit, "TMA needs {}'s strides to be positive, and below 2^39", array.name, status="LAYOUT"
                )
        return variant.schedule(self._arguments.problem, call)

    def _append(self) -> Iterator[Launch]:
        if self._arguments.spec.kvcache:
            arrays, dtype = self._arrays, storage_of(self._arrays["k"].element)
            views = {name: arrays.view(name) for name in APPEND_TENSORS}
            table_stride = arrays.strides("block_table")[0] if "block_table" in arrays else 0
            yield plan_plain_append(views, dtype, arrays.call().capacity, table_stride)

    def _zeros(self, name: str) -> Launch:
        return plan_zeros(name, self._arrays.view(name), self._arrays[name].itemsize)

    def _if_given(self, name: str, count: int) -> int:
        return select(self.program.given(f"a->{name}", "bool", False, True), count, 0)

    def _clear(self) -> Iterator[Launch]:
        """Yields the launches of a call whose rows see no key, so that their output is 0."""
        yield self._zeros("out")
        batch, heads, rows = (1, *self._arrays["lse"].shape)[-3:]
        yield from (launches := plan_empty_lse(self._arguments.spec, self._if_given("lse", batch), heads, rows))
        if not launches:
            self.fills.append(Fill("a->lse", _MINUS_INFINITY, self._if_given("lse", batch * heads * rows)))

    def _clear_gradients(self) -> Iterator[Launch]:
        """Yields the launches of a backward pass whose rows see no key, so that Q, K and V have no effect."""
        spec, (batch, heads, rows) = self._arguments.spec, (1, *self._arrays["lse"].shape)[-3:]
        for name in spec.outputs:
            if self._arrays[name].tensor:
                yield self._zeros(name)
            else:
                self.fills.append(Fill(self._pointer(name), 0, math.prod(self._arrays[name].shape)))
        yield from plan_empty_gradients(spec, batch, self._if_given("dlse", heads), rows)

    def _pointer(self, buffer: str) -> str:
        if buffer in self._arrays:
            return f"a->{self._arrays[buffer].name}"
        return self._variables.get(buffer, "NULL")

    def _step(self, launch: Launch, own: bool) -> CLaunch:
        pointers = [*map(self._pointer, launch.buffers)]
        maps = [(pointer, m, *driver_codes(m)) for pointer, m in zip(pointers, launch.maps, strict=False)]
        key = id(launch.scalars), *pointers[len(maps) :]
        kind = "attention" if own else launch.entry.rstrip("0123456789_")
        label = launch.entry if own else launch.buffers[0] if kind == "copy" else kind
        if key not in self.structs:
            name = "params" if own else f"for_{label}"
            self.structs[key] = CStruct(f"{kind}_params", name, pointers[len(maps) :], [*self._members(launch)])
        named(f"{label}_blocks", launch.blocks)
        fill = Fill(pointers[-1], 0, ceil_div(launch.zeroed_bytes, 4)) if maybe_nonzero(launch.zeroed_bytes) else None
        # An empty launch is skipped, and a call's first launch must not overlap the caller's own work.
        dependent = self._arguments.variant.gpu.capability >= 90 and launch.dependent & self._any_launched
        self._any_launched |= launch.blocks > 0
        return CLaunch(launch, own, self.structs[key], maps, fill, dependent)

    def _members(self, launch: Launch) -> Iterator[CMember]:
        for name, group in itertools.groupby(launch.scalars, lambda scalar: scalar.name.partition(".")[0]):
            scalars = list(group)
            values: list[Any] = [scalar.value for scalar in scalars]
            if len(values) == 1 and isinstance(value := values[0], Symbol):
                value.named(name)
                if scalars[0].code == "i":
                    too_large = (value > 2**31 - 1) | (value < -(2**31))
                    self.program.refuse(too_large, "{} is too large for the kernel: split the call", name)
            yield CMember(name, _C_TYPES[scalars[0].code], values)
