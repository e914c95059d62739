"""Implements loads and stores, in each state space and through generic addresses."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import S64, TYPES, U64, UNITS, UNSIGNED, Type, Vector
from flashgen.emulator.flags import Ordering
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions.convert import narrow, widen
from flashgen.emulator.instructions.table import InstructionForm, Opcode, elementwise, instruction
from flashgen.emulator.lanes import Lanes, to_bits
from flashgen.emulator.memory import check_alignment
from flashgen.emulator.registers import Operands
from flashgen.scalars import counted

# A generic address carries its space in its top bits.
_WINDOW_SHIFT = 60
_WINDOWS = {"global": 0, "shared": 1, "local": 2, "param": 3}
PARAMETER_WINDOW = _WINDOWS["param"] << _WINDOW_SHIFT
_SPACES = {**{name: name for name in _WINDOWS}, "shared::cta": "shared", "param::entry": "param"}
_SCOPES = ("cta", "cluster", "gpu", "sys", "gl")
# These are cache hints, and change no value.
PREFETCH_HINTS = ("L2::64B", "L2::128B", "L2::256B")
_CACHE_HINTS = {
    *PREFETCH_HINTS,
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "L1::no_allocate"),
    *(f"L1::evict_{priority}" for priority in ("normal", "unchanged", "first", "last")),
}


class LaneAccess(NamedTuple):
    """Holds the addresses `base + offset` of some lanes, and the bytes that each lane accesses."""

    lanes: Lanes
    base: Vector
    offset: int
    width: int
    line: int

    def addresses(self) -> Vector:
        base = self.lanes.pick(self.base)
        wide = base.view(S64) if base.itemsize == 8 else base.view(UNSIGNED[4]).astype(S64)
        addresses: Vector = wide + self.offset
        return addresses


def _load_global(batch: Batch, place: LaneAccess, *, non_coherent: bool = False) -> Vector:
    addresses = place.addresses()
    batch.stats.global_bytes_read += place.lanes.count * place.width
    batch.dependency.read(place.lanes, addresses, place.width, non_coherent=non_coherent)
    return batch.launch.memory.gather(addresses, place.width)


def _store_global(batch: Batch, place: LaneAccess, values: Vector) -> None:
    addresses = place.addresses()
    batch.stats.global_bytes_written += values.nbytes
    batch.dependency.write(place.lanes, addresses, place.width)
    batch.launch.memory.scatter(addresses, values)


def _load_shared(batch: Batch, place: LaneAccess) -> Vector:
    return batch.shared.load(batch.shared.access(*place))


def _store_shared(batch: Batch, place: LaneAccess, values: Vector) -> None:
    batch.shared.store(batch.shared.access(*place), values)


def _checked(place: LaneAccess, size: int, space: str) -> Vector:
    addresses = place.addresses()
    check_alignment(addresses, place.width, space)
    for address in (int(addresses.min()), int(addresses.max())):
        if not 0 <= address <= size - place.width:
            raise Hazard(
                "out-of-bounds",
                f"{counted(place.width, 'byte')} at offset {address} of {counted(size, 'byte')} of {space} memory",
            )
    return addresses


def _local_units(batch: Batch, place: LaneAccess) -> Vector:
    size = batch.launch.local_bytes
    units: Vector = (place.lanes.index * size + _checked(place, size, "local")) // place.width
    return units


def _load_local(batch: Batch, place: LaneAccess) -> Vector:
    return batch.local.view(UNITS[place.width]).take(_local_units(batch, place))


def _store_local(batch: Batch, place: LaneAccess, values: Vector) -> None:
    batch.local.view(values.dtype).put(_local_units(batch, place), values)


def _load_param(batch: Batch, place: LaneAccess) -> Vector:
    parameters, width = batch.launch.parameters, place.width
    units = _checked(place, parameters.size, "parameter") // width
    return parameters[: parameters.size // width * width].view(UNITS[width]).take(units)


def generic_space(address: int) -> tuple[str, int]:
    """Returns the state space that a generic address points into, and the address in that space."""
    for space, window in _WINDOWS.items():
        if address >> _WINDOW_SHIFT == window:
            return space, address - (window << _WINDOW_SHIFT)
    return "global", address


def _by_space(batch: Batch, place: LaneAccess) -> Iterator[tuple[str, Vector, LaneAccess]]:
    """Splits a generic access. Yields each state space, which of the lanes are in it, and their addresses there."""
    addresses = place.base.view(S64) + place.offset
    windows = addresses >> _WINDOW_SHIFT
    windows[(windows < 0) | (windows >= len(_WINDOWS))] = _WINDOWS["global"]  # where it will be out of bounds
    for space, window in _WINDOWS.items():
        inside = windows == window
        if bits := place.lanes.bits & to_bits(inside):
            part = LaneAccess(batch.lanes(bits), addresses - (window << _WINDOW_SHIFT), 0, place.width, place.line)
            yield space, place.lanes.pick(inside), part


def _load_generic(batch: Batch, place: LaneAccess) -> Vector:
    values = np.empty(place.lanes.count, UNITS[place.width])
    for space, which, part in _by_space(batch, place):
        values[which] = _LOADS[space](batch, part)
    return values


def _store_generic(batch: Batch, place: LaneAccess, values: Vector) -> None:
    for space, which, part in _by_space(batch, place):
        if space not in _STORES:
            raise Hazard("out-of-bounds", "a store to the kernel's parameters, which are read-only")
        _STORES[space](batch, part, values[which])


_LOADS: dict[str, Callable[[Batch, LaneAccess], Vector]] = {
    "global": _load_global,
    "shared": _load_shared,
    "local": _load_local,
    "param": _load_param,
    "generic": _load_generic,
}
_STORES: dict[str, Callable[[Batch, LaneAccess, Vector], None]] = {
    "global": _store_global,
    "shared": _store_shared,
    "local": _store_local,
    "generic": _store_generic,
}


def take_ordering(opcode: Opcode, semantics: str | None) -> Ordering:
    """Consumes the scope modifier and returns the ordering. A scope narrower than the GPU does not order two blocks."""
    if opcode.choice(_SCOPES) in ("cta", "cluster"):
        return Ordering()
    return Ordering(semantics in ("acquire", "acq_rel", "sc"), semantics in ("release", "acq_rel", "sc"))


def _strength(opcode: Opcode, space: str, strongest: str) -> Ordering | None:
    """Returns the access's ordering, or None if blocks cannot signal each other with it."""
    if space not in ("global", "generic"):
        opcode.flag("volatile")
        return None
    semantics = opcode.choice(("volatile", "relaxed", strongest))
    return take_ordering(opcode, semantics) if semantics else None


def _shape(opcode: Opcode) -> tuple[str, Type, int]:
    """Returns the state space, the element type and the number of elements."""
    while opcode.choice(_CACHE_HINTS):
        pass
    space = _SPACES.get(opcode.choice(_SPACES) or "", "generic")
    dtype, count = TYPES[opcode.one_of(TYPES)], int((opcode.choice(("v2", "v4", "v8")) or "v1")[1:])
    if dtype.itemsize * count > (32 if space == "global" else 16):
        raise unsupported(f"a {space} access of {dtype.itemsize * count} bytes")
    return space, dtype, count


@instruction("ld")
def _load(opcode: Opcode) -> InstructionForm:
    space, dtype, count = _shape(opcode)
    load, width, ordering = _LOADS[space], dtype.itemsize * count, _strength(opcode, space, "acquire")
    hinted = opcode.flag("L2::cache_hint")
    if space == "global" and opcode.flag("nc"):
        load = functools.partial(_load_global, non_coherent=True)

    def bind(operands: Operands) -> Step:
        operands.expect(2 + hinted)
        holders = [(token, operands.holder(token, dtype)) for token in operands.vector(0, count)]
        targets = [(operands.file.register(token, holder), holder) for token, holder in holders]
        (base, offset), line = operands.address(1), operands.line

        def step(batch: Batch) -> None:
            registers, lanes = batch.registers, batch.active
            place = LaneAccess(lanes, registers[base], offset, width, line)
            values = lanes.spread(load(batch, place)).view(dtype)
            if ordering:
                addresses = place.addresses()
                batch.interleaving.observe((lanes.bits, addresses.tobytes(), values.tobytes()))
                batch.flags.read(lanes, addresses, ordering, line)
            for position, (target, holder) in enumerate(targets):
                element = values[position::count]
                registers[target] = np.ascontiguousarray(element) if holder is dtype else widen(element, holder)

        return step

    return InstructionForm(bind, polls=ordering is not None)


@instruction("st")
def _store(opcode: Opcode) -> InstructionForm:
    space, dtype, count = _shape(opcode)
    if space not in _STORES:
        raise unsupported("function calls")
    ordering, hinted = _strength(opcode, space, "release"), opcode.flag("L2::cache_hint")
    store, width, bits = _STORES[space], dtype.itemsize * count, UNSIGNED[dtype.itemsize]

    def bind(operands: Operands) -> Step:
        operands.expect(2 + hinted)
        sources = [operands.file.source(token, operands.holder(token, dtype)) for token in operands.vector(1, count)]
        (base, offset), line = operands.address(0), operands.line

        def step(batch: Batch) -> None:
            registers, lanes = batch.registers, batch.active
            values = np.empty(batch.total * count, bits)
            for position, source in enumerate(sources):
                values[position::count] = narrow(registers[source], bits)
            place = LaneAccess(lanes, registers[base], offset, width, line)
            store(batch, place, lanes.pick(values.view(UNITS[width])))
            if ordering:
                batch.flags.write(lanes, place.addresses(), ordering, line)

        return step

    return InstructionForm(bind, has_result=False)


@instruction("cvta")
def _convert_address(opcode: Opcode) -> InstructionForm:
    opcode.require("u64")
    window = _WINDOWS[_SPACES[opcode.one_of(_SPACES)]] << _WINDOW_SHIFT
    if opcode.flag("to"):
        return elementwise(lambda address: address - window, U64, U64)
    return elementwise(lambda address: address + window, U64, U64)
