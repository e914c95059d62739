"""What a kernel's source states about its own launch, so that an edited copy outlives the template that wrote it."""

import binascii
import re
import textwrap
from typing import Any, NamedTuple, Self

# Raise it when a kernel is launched in another way or a member of Params changes its meaning, and adapt the sources of
# the old version in old_sources.py. Adding, removing, reordering or renaming members needs no new version.
LAUNCH_VERSION = 2

_LIMITS = {
    "threads": range(32, 1025, 32),
    "smem_bytes": range(1, 2**18),
    "alignment": (1, 2, 4, 8, 16),
    "tma_rows": range(1, 257),
    "tma_swizzle": (32, 64, 128),
    "dq_accum_floats": range(2**17),
    "row_stats_bytes": range(2**14),
    "dq_semaphores": range(33),
    "balancing": range(1, 1025),
}


class LaunchInfo(NamedTuple):
    """What the host must know of a compiled kernel, beyond its class, its knobs and its Params."""

    threads: int = 0
    smem_bytes: int = 0  # dynamic shared memory
    alignment: int = 0  # bytes that divide the addresses and strides of Q, K, V and O
    packs_gqa: bool = False  # whether the query heads of a GQA group share a tile's rows
    can_split: bool = False  # whether the kernel takes a number of splits
    log2_scale: bool = False  # whether it takes the softmax scale multiplied by log2 e
    tma_rows: tuple[int, ...] = ()  # the height of each tensor map's box
    tma_swizzle: tuple[int, ...] = ()  # the width of each box in bytes, which is also its swizzle
    dq_accum_floats: int = 0  # this and the next two size the backward pass's scratch, for one tile of queries
    row_stats_bytes: int = 0
    dq_semaphores: int = 0
    chains_launches: bool = False  # whether its kernels wait for the one before, and so may be dependent launches
    resets_counters: bool = False  # whether its kernels leave their counters zero
    fuses_lists: bool = False  # whether `classify_tiles` can do the work of the launches before and after it
    balancing: tuple[int, ...] = ()  # the first fields of `Balancing`, if `schedule_tiles` lists the tiles

    @classmethod
    def of(cls, variant: Any) -> Self:
        """Returns the figures of a `Variant`. That class imports this module, so it cannot be named here."""
        if variant.spec.backward:  # its O is dO
            boxes = [variant.layouts[name] for name in "QKVO"] if variant.kv_loader == "tma" else []
        else:
            boxes = variant.boxes
        accumulates_dq = variant.spec.backward and variant.tensor_cores
        scratch = (variant.dq_floats, variant.stats_bytes, variant.dq_writers) if accumulates_dq else ()
        return cls(
            variant.threads,
            variant.shared_bytes,
            variant.alignment,
            variant.packs_heads,
            "splits" in variant.knobs if variant.spec.backward else variant.splits_kv,
            not variant.scales_before_softmax,
            tuple(box.rows for box in boxes),
            tuple(box.panel for box in boxes),
            *scratch,
        )._replace(
            chains_launches=variant.chains_launches,
            resets_counters=not variant.spec.backward and "tile_counter" in variant.params.buffers,
            fuses_lists=variant.fuses_lists,
            balancing=variant.balancing[:4] if variant.balances else (),
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads what `str` wrote, such as `threads=128 tma_rows=64,32`. Raises KeyError for an unknown name."""
        values: dict[str, Any] = {}
        for name, _, digits in (setting.partition("=") for setting in text.split()):
            kind, numbers = type(cls._field_defaults[name]), tuple(map(int, digits.split(",")))
            values[name] = kind(numbers if kind is tuple else numbers[0])
        return cls(**values)

    def check(self) -> None:
        """Raises ValueError for a figure that no launch can have."""
        for name, allowed in _LIMITS.items():
            if wrong := [number for number in _numbers(getattr(self, name)) if number not in allowed]:
                raise ValueError(f"{name}={wrong[0]} is out of range")
        if len(self.tma_rows) != len(self.tma_swizzle):
            raise ValueError("tma_rows and tma_swizzle differ in length")
        if len(self.balancing) not in (0, 4):
            raise ValueError("balancing has four numbers")

    def __str__(self) -> str:
        stated = {name: _numbers(value) for name, value in self._asdict().items() if value}
        return " ".join(f"{name}={','.join(map(str, numbers))}" for name, numbers in stated.items())


class StructMember(NamedTuple):
    """A member of a C++ struct. Every pointer has the type "*"."""

    type: str
    name: str


Structs = dict[str, tuple[StructMember, ...]]


def with_launch_info(source: str, variant: Any) -> str:
    """Returns a variant's rendered source, with its launch stated at the end of the first comment."""
    info = LaunchInfo.of(variant)
    sums = head_checksum(variant.summary, str(info)), params_checksum(param_structs(without_comments(source)))
    text = f"launch v{LAUNCH_VERSION}: {info}; checksums {sums[0]} {sums[1]}"
    comment = textwrap.fill(text, 120, initial_indent="// ", subsequent_indent="// ")
    return re.sub(r"\A(?://.*\n)*", lambda head: f"{head[0]}{comment}\n", source)


def head_checksum(summary: str, info: str) -> str:
    """Covers the class, the knobs and the figures. The target is left out, so a user may change it."""
    return _checksum(f"{summary.rpartition(';')[0]} {info}")


def params_checksum(structs: Structs) -> str:
    return _checksum(" ".join(f"{kind} {name}" for members in structs.values() for kind, name in members))


def param_structs(code: str) -> Structs:
    """Returns Params and the structs that are its members' types, from code with no comments."""
    bodies = dict(reversed(re.findall(r"\bstruct\s+(\w+)\s*\{([^{}]*)", code)))
    params = _members(bodies.get("Params", ""))
    return {"Params": params} | {kind: _members(bodies[kind]) for kind in dict(params) if kind in bodies}


def without_comments(source: str) -> str:
    """The lines keep their numbers."""
    return re.sub(r"//[^\n]*|/\*.*?(?:\*/|\Z)", lambda comment: "\n" * comment[0].count("\n"), source, flags=re.DOTALL)


def _members(body: str) -> tuple[StructMember, ...]:
    members: list[StructMember] = []
    for statement in filter(str.strip, body.split(";")):
        declarators = [re.findall(r"\w+|\S", part) or [""] for part in statement.split(",")]
        kind = " ".join(declarators[0][:-1])
        members += [StructMember("*" if "*" in tokens else kind, tokens[-1]) for tokens in declarators]
    return tuple(members)


def _numbers(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (int(value),)


def _checksum(text: str) -> str:
    return f"{binascii.crc_hqx(text.encode(), 0):04x}"
