"""A kernel launch as plain data. The GPU and the emulator run the same one, and the C export is written from it."""

import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from flashgen.arithmetic import maybe_nonzero, refuse, round_up
from flashgen.errors import ArgumentError
from flashgen.tracing import Traced, computed, example

MAX_BLOCKS = 2**31 - 1
SCRATCH_ALIGNMENT = 256


class Scalar(NamedTuple):
    """One field of a kernel's parameter struct. `code` is its `struct` format: int, long long or float."""

    name: str
    code: Literal["i", "q", "f"]
    value: int | float


class TensorMap(NamedTuple):
    """How TMA sees one buffer. Innermost dimension first; what lies outside reads as zero and is not written."""

    itemsize: int
    sizes: tuple[int, ...]  # elements
    strides: tuple[int, ...]  # bytes, for every dimension but the innermost
    box: tuple[int, ...]  # the elements that one copy moves
    swizzle: int  # bytes: 0, 32, 64 or 128

    @property
    def span(self) -> int:
        """Returns the bytes from the start of the first element to the end of the last."""
        steps = zip(self.sizes, (self.itemsize, *self.strides), strict=True)
        return self.itemsize + sum((size - 1) * stride for size, stride in steps)


_code_of, _value_of = operator.itemgetter(1), operator.itemgetter(2)  # of a Scalar


@functools.cache
def _packer(codes: str) -> Callable[..., bytes]:
    return struct.Struct(f"@{codes}0q").pack


def _between(data: bytes, start: int, end: int | None) -> bytes:
    return data[start:end]


def _pack_traced(codes: str, values: Sequence[Any]) -> bytes:
    """Has a fast path pack only the values that vary from call to call. The others become runs of bytes between."""
    varying = [index for index, value in enumerate(values) if isinstance(value, Traced) and value.trace.varies(value)]
    whole = computed(_packer(codes), *[example(x) if index in varying else x for index, x in enumerate(values)])
    if not varying:
        return whole  # type: ignore[no-any-return]
    form, end, parts = "", 0, []
    for index in varying:
        if (start := struct.calcsize(f"{codes[:index]}0{codes[index]}")) > end:
            form += f"{start - end}s"
            parts.append(computed(_between, whole, end, start))
        form += codes[index]
        parts.append(values[index])
        end = start + struct.calcsize(codes[index])
    rest = computed(_between, whole, end, None)
    return computed(_packer(f"{form}{len(example(rest))}s"), *parts, rest)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Launch:
    """Everything about a launch but the addresses, so that one plan serves every call of the same shape.

    The first of the `buffers` reach the kernel as `maps`, one 128-byte argument each. Then comes one struct: a pointer
    for each other buffer, and the `scalars`. A kernel states its own cluster size.

    A `dependent` launch may start before the one ahead of it on the stream has ended (programmatic dependent launch,
    from sm_90). Its kernel runs `griddepcontrol.wait` before it touches global memory.

    `counters` are buffers that are zero when the launch starts, and that its kernel leaves zero, so no memset is
    needed. The device supplies them, unless it is given their addresses. One of 0 bytes is null.
    """

    entry: str
    blocks: int
    threads: int
    shared_bytes: int
    buffers: tuple[str, ...]
    scalars: tuple[Scalar, ...]
    maps: tuple[TensorMap, ...] = ()
    zeroed_bytes: int = 0  # if any, the last buffer is this much scratch, which the device clears before each launch
    dependent: bool = False
    counters: Mapping[str, int] = field(default_factory=dict, hash=False)  # bytes, by buffer name

    def __post_init__(self) -> None:
        message = "the call needs {} blocks and a grid holds {}: split the batch"
        refuse(self.blocks > MAX_BLOCKS, message, self.blocks, MAX_BLOCKS)

    def pack_scalars(self) -> bytes:
        """Returns the struct's bytes after its pointers, padded as C pads them."""
        codes, values = "".join(map(_code_of, self.scalars)), [*map(_value_of, self.scalars)]
        try:
            return _pack_traced(codes, values) if Traced in map(type, values) else _packer(codes)(*values)
        except (struct.error, OverflowError) as error:
            raise ArgumentError(f"a size or stride is too large for the kernel ({error}): split the call") from None

    def pack(self, *pointers: int) -> bytes:
        """Returns the whole struct, given one address for each buffer that has no map."""
        return struct.pack(f"{len(self.buffers) - len(self.maps)}Q", *pointers) + self.pack_scalars()


@dataclass(slots=True)
class Schedule:
    """The launches of one call, in order and all from one binary, and the scratch buffers that they share."""

    launches: tuple[Launch, ...]
    scratch: Mapping[str, int]  # bytes, by buffer name

    def offsets(self) -> list[int]:
        """Returns where each scratch buffer starts, and where the last one ends."""
        offsets = [0]
        for nbytes in self.scratch.values():
            offsets.append(offsets[-1] + round_up(nbytes, SCRATCH_ALIGNMENT))
        return offsets

    @property
    def scratch_bytes(self) -> int:
        return self.offsets()[-1]

    @property
    def counters(self) -> dict[str, int]:
        """The bytes of every launch's counters, by name. Those of one name have one size."""
        sizes = (item for launch in self.launches for item in launch.counters.items())
        return {name: nbytes for name, nbytes in sizes if maybe_nonzero(nbytes)}

    def bind(self, bind_launch: Callable[[Launch], Callable[..., None]], names: Sequence[str]) -> Callable[..., None]:
        """Returns a function that queues the launches, given a stream, the aligned address of `scratch_bytes` of
        memory, and the address of each buffer in `names`. Any other buffer is null."""
        offsets = self.offsets()[:-1]
        places = {name: place for place, name in enumerate((*names, *self.scratch), 1)}  # place 0 holds null
        steps = [
            (bind_launch(launch), operator.itemgetter(*[places.get(name, 0) for name in launch.buffers]))
            for launch in self.launches
        ]

        def run(stream: int, scratch: int, *addresses: int) -> None:
            every = (0, *addresses, *[scratch + offset for offset in offsets]) if offsets else (0, *addresses)
            for launcher, pick in steps:
                launcher(stream, *pick(every))

        return run
