"""The base class of the kernel families: a variant's knobs, its costs, its source and its launch."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from flashgen.compiler import render
from flashgen.gpus import KIB, MAX_REGISTERS, REGISTERS_PER_SM, Gpu
from flashgen.kernels.call import Call, Strides
from flashgen.kernels.estimator import Estimate, Footprint, Grid, Work, blocks_per_sm, estimate
from flashgen.kernels.launch_info import with_launch_info
from flashgen.kernels.params import Params
from flashgen.kernels.traits import Traits
from flashgen.launch import Schedule, TensorMap
from flashgen.problem import AttentionSpec, Problem
from flashgen.spec.expr import BIAS, SCORE
from flashgen.spec.features import ScoreMod
from flashgen.spec.score_mods import ComposedScoreMod

Config = dict[str, str | int | bool]  # "family", then one entry for each knob
Space = Mapping[str, Sequence[int]]  # the values that each knob may take

SPARE_REGISTERS = 16  # beyond the need, for ptxas to schedule loads ahead
RAGGED_REGISTERS = 8  # for a sequence's lengths and offsets
SPARSE_REGISTERS = 8  # for a tile's list of blocks, and for what a mask function keeps of each row
DROPOUT_REGISTERS = 8
BIAS_TILE_REGISTERS = 0.2  # for each score that a thread holds
# These instructions for each score were counted in machine code.
BIAS_TILE_INSTRUCTIONS, BIAS_GROUP_INSTRUCTIONS = 4, 13
DROPOUT_INSTRUCTIONS, PACKED_DROPOUT_INSTRUCTIONS = 6.5, 10.5
REREAD_HANDICAP = 2
USUAL_BLOCK = 128  # the queries and keys of a block in PyTorch's BlockMask, and in most masks that are made of blocks
KV_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
BALANCED_SPLITS = 256  # over a cache, this further value gives each sequence splits by its own length


class SmemLayout(NamedTuple):
    """The layout of a swizzled tile in shared memory, which is cut into panels of whole rows."""

    rows: int
    row_bytes: int
    cut: int = 0  # where warps share a row, each one's part starts at a multiple of this many bytes

    @property
    def panel(self) -> int:
        """Returns the bytes of the widest swizzle that divides a row and its parts."""
        return math.gcd(self.row_bytes, self.cut, 128)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True, kw_only=True)
class Variant(Traits, ABC):
    """A variant is one kernel: a family's template with its knobs set, for one GPU and one class of problems.

    A family is a subclass. Its fields after `gpu` and `spec` are the knobs, and its template reads it as `cfg`.
    """

    family: ClassVar[str]
    space: ClassVar[Space]
    default_knobs: ClassVar[Mapping[str, int]] = {}  # only a pin or a search moves these, so a default is quick to find

    block_m: int
    block_n: int
    stages: int = 1  # how many tiles it takes to fill the pipeline of the main loop
    cluster: int = 1
    l2_hints: bool = False  # whether TMA tells L2 which of its loads to keep

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        """Returns why the family does not serve this class on this GPU, or None if it does."""
        return None

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        """Returns the knobs for one class, with their values."""
        return cls.space

    @classmethod
    def suited_knobs(cls, problem: Problem, gpu: Gpu) -> Space:
        """Returns the values that are worth trying for a problem, of the knobs that its sizes narrow down."""
        return {}

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """Returns an estimate of the registers that a thread needs to run without spills."""

    @abstractmethod
    def work(self) -> Work:
        """Returns what one block does in one step of its main loop."""

    @property
    def target(self) -> str:
        """Returns the architecture that NVRTC compiles this kernel for."""
        return self.gpu.target

    # What the knobs imply

    @property
    def kv_warps(self) -> int:
        """Returns how many warps hold the same query rows, and share out the keys of each tile."""
        return 1

    @property
    def split_counts(self) -> Sequence[int]:
        """Returns the values of `splits` that this variant's binary serves."""
        others = (replace(self, splits=count) for count in self.knobs.get("splits", (1,)))
        return [
            other.splits for other in others if (other.splits_kv, other.balances) == (self.splits_kv, self.balances)
        ]

    @functools.cached_property
    def balances(self) -> bool:
        """Returns whether a first kernel chooses each tile's splits from the lengths, and lists them."""
        if self.spec.kvcache:
            return self.splits_kv and (self.spec.batch_invariant or self.splits == BALANCED_SPLITS)
        return self.splits_kv and self.spec.varlen

    @property
    def has_idle_tiles(self) -> bool:
        """Returns whether a place in the launch may have no rows."""
        return self.spec.varlen or self.balances

    @property
    def bias_tile_bytes(self) -> int:
        """Returns the shared memory of all the warps' BiasTiles, if each score of a step has one word there."""
        return 4 * self.block_m * self.block_n * (self.dense_bias and self.tensor_cores)

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        return self.block_m, self.block_n, self.threads

    @property
    def scores_per_thread(self) -> int:
        """Returns how many scores a thread holds in one step."""
        return self.block_m * self.block_n // self.threads

    @property
    def feature_registers(self) -> int:
        masks = 4 * bool(self.spec.mask) + 4 * self.spec.window + RAGGED_REGISTERS * self.spec.ragged
        masks += SPARSE_REGISTERS * self.block_sparse + DROPOUT_REGISTERS * self.spec.dropout
        return self._costed_score_mod.registers(self.scores_per_thread) + masks

    @property
    def feature_instructions(self) -> float:
        """Returns what the score modifiers and dropout add to each score."""
        dropout = PACKED_DROPOUT_INSTRUCTIONS if self.packed_heads > 1 else DROPOUT_INSTRUCTIONS
        return self._costed_score_mod.instructions + dropout * self.spec.dropout

    @property
    def _costed_score_mod(self) -> ComposedScoreMod:
        if self.bias_tile_bytes:
            return _with_bias_costs(self.score_mod, BIAS_TILE_INSTRUCTIONS, BIAS_TILE_REGISTERS)
        # A thread that holds a whole row reads any other bias a few keys at a time.
        return _with_bias_costs(self.score_mod, BIAS_GROUP_INSTRUCTIONS, 0) if self.owns_rows else self.score_mod

    @property
    def tensor_columns(self) -> int:
        """Returns the columns of tensor memory that a block allocates."""
        return 0

    @property
    def register_limit(self) -> int:
        return min(MAX_REGISTERS, REGISTERS_PER_SM // self.threads)

    @functools.cached_property
    def blocks_per_sm(self) -> int:
        """Returns the occupancy that the kernel asks ptxas for. Unasked, ptxas takes all the registers it can."""
        return blocks_per_sm(self.gpu, self._model[0])

    def infeasible_reason(self) -> str | None:
        """Returns why this variant is infeasible, or None if it is feasible."""
        if self.shared_bytes > self.gpu.sm.shared_per_block:
            needed, limit = self.shared_bytes / KIB, self.gpu.sm.shared_per_block / KIB
            return f"it needs {needed:g} KiB of shared memory, and {self.gpu.name} gives a block {limit:g} KiB"
        if self.registers > self.register_limit:
            return f"it needs about {self.registers} registers a thread, and the limit is {self.register_limit}"
        return None

    def suits(self, problem: Problem) -> bool:
        """Returns whether a default for the problem could have this variant's knobs."""
        suited = self.suited_knobs(problem, self.gpu)
        return all(getattr(self, knob) in values for knob, values in suited.items() if knob in self.knobs)

    def estimate(self, problem: Problem, registers: int | None = None) -> Estimate:
        """Returns the modelled time, with ptxas's register count where it is known."""
        footprint, work = self._model
        footprint = self._footprint(registers) if registers else footprint
        return estimate(problem, self.gpu, footprint, work, self._grid(problem))

    @abstractmethod
    def _grid(self, problem: Problem) -> Grid: ...

    @functools.cached_property
    def _model(self) -> tuple[Footprint, Work]:
        work = self.work()
        if self.block_sparse:  # the estimate knows no mask, and only some masks are made of blocks
            work = work._replace(handicap=work.handicap * math.sqrt(self._blocks_touched))
        return self._footprint(), work

    @property
    def _blocks_touched(self) -> float:
        """Returns how many of a mask's usual blocks a tile overlaps on average. Any one of them makes it a visit."""
        sides = max(self.block_m // self.packed_heads, 1), self.block_n
        return math.prod(1 + (side - math.gcd(side, USUAL_BLOCK)) / USUAL_BLOCK for side in sides)

    def _footprint(self, registers: int | None = None) -> Footprint:
        registers = registers or min(self.registers + SPARE_REGISTERS, MAX_REGISTERS)
        warps = self.threads // 32
        return Footprint(self.block_m, self.block_n, warps, registers, self.shared_bytes, self.tensor_columns)

    # Its name and its source

    @property
    def knobs(self) -> Space:
        return self.space_for(self.spec)

    @property
    def config(self) -> Config:
        return {"family": self.family, **{knob: getattr(self, knob) for knob in self.knobs}}

    def __str__(self) -> str:
        return describe(self.config)

    @property
    def summary(self) -> str:
        """Returns what is compiled in. Classes and configs that differ only in the rest share a binary."""
        spec = self.spec._replace(head_dim=self.width, value_dim=self.value_width, group=self.packed_heads)
        compiled = {knob: value for knob, value in self.config.items() if knob not in ("pack_gqa", "splits")}
        compiled |= {"pack_gqa": True} if self.pack_gqa else {}
        compiled |= {"split_kv": True} if self.splits_kv and not self.spec.kvcache else {}
        compiled |= {"balanced": True} if self.splits == BALANCED_SPLITS else {}
        return f"{str(spec).replace('-g1-', '-').removesuffix('-g1')}; {describe(compiled)}; {self.target}"

    @property
    def template(self) -> str:
        return f"{'backward' if self.spec.backward else 'forward'}/{self.family}.cu.jinja"

    @functools.cached_property
    def source(self) -> str:
        return with_launch_info(render(self.template, cfg=self), self)

    # Launching

    @property
    @abstractmethod
    def params(self) -> Params: ...

    def can_address(self, strides: Strides, rows: int, heads: int, batch: int) -> bool:
        """Returns whether an aligned tensor with these strides can be used in place."""
        return True

    def blocks(self, tiles: int, sm_margin: int) -> int:
        return tiles

    def tensor_maps(self, problem: Problem, call: Call) -> tuple[TensorMap, ...]:
        """Returns the tensor maps that the kernel takes, in the order Q, K, V and O."""
        return ()

    @abstractmethod
    def schedule(self, problem: Problem, call: Call) -> Schedule:
        """Returns the launches for a problem that is not empty."""


@dataclass(frozen=True, kw_only=True)
class StridedVariant(Variant):
    """A family of this kind has one block for each tile, which finds its rows by pointers and strides."""

    kv_loader = "pointers"

    warps: int

    @classmethod
    def packing(cls, spec: AttentionSpec) -> tuple[bool, ...]:
        """Packing costs such a family nothing but a binary for each group size."""
        return (False,) if spec.backward else (True,) if spec.ragged else (False, True)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def estimate(self, problem: Problem, registers: int | None = None) -> Estimate:
        """Decoding should read the cache once for each 64 packed rows. The model takes a second read to hit L2."""
        estimate = super().estimate(problem, registers)
        rereads = (self.splits_kv or self.pack_gqa) and self.block_m < min(problem.seqlen_q * self.packed_heads, 64)
        return estimate._replace(ms=estimate.ms * REREAD_HANDICAP) if rereads else estimate


@functools.cache
def _with_bias_costs(composed: ComposedScoreMod, instructions: int, registers: float) -> ComposedScoreMod:
    """Returns the same modifiers, with these costs for each score of a bias."""
    bias = ScoreMod(SCORE + BIAS, instructions, registers)
    return replace(composed, mods=tuple(bias if mod.expr == bias.expr else mod for mod in composed.mods))


def describe(config: Mapping[str, object]) -> str:
    """Returns a config on one line, with each knob as `--set` takes it."""
    knobs = (f"{knob}={str(value).lower()}" for knob, value in config.items() if knob != "family")
    return " ".join((str(config["family"]), *knobs))


def outline(config: Mapping[str, object]) -> str:
    """Returns a config's family and tile, as in "mma 128x64"."""
    tile = "x".join(str(config[knob]) for knob in ("block_m", "block_n") if knob in config)
    return f"{config['family']} {tile}".rstrip()
