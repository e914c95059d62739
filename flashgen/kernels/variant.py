"""What every kernel family provides."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from flashgen.arithmetic import round_up
from flashgen.compiler import render
from flashgen.gpus import KIB, MAX_REGISTERS, REGISTERS_PER_SM, Gpu
from flashgen.kernels import planning
from flashgen.kernels.call import Call, Strides
from flashgen.kernels.estimator import Estimate, Footprint, Grid, Work, blocks_per_sm, estimate, forward_grid
from flashgen.kernels.params import Params, params_for
from flashgen.launch import Schedule, TensorMap
from flashgen.problem import ITEMSIZE, AttentionSpec, Problem
from flashgen.spec.score_mods import ComposedScoreMod, score_mod_for

Config = dict[str, str | int | bool]  # "family", then one entry for each knob
Space = Mapping[str, Sequence[int]]  # the values that each knob may take

SPARE_REGISTERS = 16  # beyond the need, for ptxas to schedule loads ahead
REREAD_HANDICAP = 2
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


class Tile(NamedTuple):
    """A swizzled tile in shared memory."""

    rows: int
    row_bytes: int
    cut: int = 0  # where warps share a row, each one's part starts at a multiple of this many bytes

    @property
    def panel(self) -> int:
        """The widest swizzle that divides a row and its parts."""
        return math.gcd(self.row_bytes, self.cut, 128)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True, kw_only=True)
class Variant(ABC):
    """One kernel: a family's template with its knobs set, for one GPU and one class of problems.

    A family is a subclass. Its fields after `gpu` and `spec` are the knobs, and its template reads it as `k`.
    """

    family: ClassVar[str]
    space: ClassVar[Space]
    usual: ClassVar[
        Mapping[str, int]
    ] = {}  # knobs that only a pin or a search moves, which keeps a default quick to find
    strided: ClassVar[bool]  # whether the kernel takes pointers and strides, and not tensor maps

    gpu: Gpu
    spec: AttentionSpec
    block_m: int
    block_n: int
    cluster: int = 1
    splits: int = 1  # the most blocks that share one tile's keys

    @classmethod
    def refusal(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        """Why the family does not serve this class on this GPU, if it does not."""
        return None

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        """The knobs for one class."""
        return {**cls.space, "splits": SPLITS} if spec.kvcache else cls.space

    @property
    @abstractmethod
    def alignment(self) -> int:
        """Bytes that must divide the address and each stride of Q, K, V and O. An element's own size always must."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """What a thread needs to run without spills, by arithmetic. ptxas has the last word."""

    @abstractmethod
    def work(self) -> Work:
        """What one block does in one step of its main loop."""

    # What the class implies

    @property
    def fp8(self) -> bool:
        return self.spec.dtype == "fp8"

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.spec.dtype]

    @property
    def width(self) -> int:
        """The elements that the kernel reads in a row of Q or K. They must be zero past the head dim."""
        return round_up(self.spec.head_dim, self.alignment // self.itemsize)

    @property
    def value_width(self) -> int:
        """The elements that it reads in a row of V, and writes in a row of O."""
        return round_up(self.spec.value_dim, self.alignment // self.itemsize)

    @property
    def score_mod(self) -> ComposedScoreMod:
        return score_mod_for(self.spec)

    @property
    def modified(self) -> bool:
        """Whether a logit is more than the scaled product."""
        return self.spec.softcap or self.spec.alibi or self.spec.mask == "bias"

    @property
    def logits(self) -> bool:
        """Whether the kernel forms the logits. Otherwise the scale goes into the exponential's one FMA."""
        return self.modified

    @property
    def irregular(self) -> bool:
        """Whether tiles that need a mask can come after ones that do not."""
        return self.spec.window or self.spec.mask is not None

    @property
    def gathers(self) -> bool:
        """Whether each row of K and V is looked up, and not found by stepping."""
        return self.strided and bool(self.spec.mask or self.spec.kvcache or self.spec.page_size)

    @property
    def uneven(self) -> bool:
        """Whether tiles differ in the keys that they visit."""
        return self.spec.causal or self.irregular or self.spec.ragged

    @property
    def pack(self) -> int:
        """How many query heads share a tile's rows, and so each load of K and V."""
        return self.spec.group if self.spec.ragged and self.strided else 1

    @property
    def feature_registers(self) -> int:
        bias = self.scores_per_thread // 2 if self.spec.mask == "bias" else 0  # its loads are under way together
        return bias + 12 * self.modified + 4 * bool(self.spec.mask) + 4 * self.spec.window + 8 * self.spec.ragged

    @property
    def feature_instructions(self) -> int:
        """For each score. A bias is taken to be dense, and a boolean mask to be key padding, in few tiles."""
        return self.modified + 14 * self.spec.softcap + 2 * self.spec.alibi + 17 * (self.spec.mask == "bias")

    # What the knobs imply

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.block_m, self.block_n, self.threads

    @property
    def scores_per_thread(self) -> int:
        """In one tile of keys."""
        return self.block_m * self.block_n // self.threads

    @property
    def tiles_in_flight(self) -> int:
        """How many key tiles it takes to fill the kernel's pipeline."""
        return 1

    @property
    def register_limit(self) -> int:
        return min(MAX_REGISTERS, REGISTERS_PER_SM // self.threads)

    @property
    def blocks_per_sm(self) -> int:
        """The occupancy that the kernel asks ptxas for. Unasked, ptxas takes all the registers it can."""
        return blocks_per_sm(self.gpu, self._model[0])

    def broken_limit(self) -> str | None:
        """The limit that makes this variant infeasible, if one does."""
        if self.shared_bytes > self.gpu.sm.shared_per_block:
            needed, limit = self.shared_bytes / KIB, self.gpu.sm.shared_per_block / KIB
            return f"it needs {needed:g} KiB of shared memory, and {self.gpu.name} gives a block {limit:g} KiB"
        if self.registers > self.register_limit:
            return f"it needs about {self.registers} registers a thread, and the limit is {self.register_limit}"
        return None

    def estimate(self, problem: Problem, registers: int | None = None) -> Estimate:
        """The modelled time, with ptxas's register count where it is known."""
        footprint, work = self._model
        footprint = self._footprint(registers) if registers else footprint
        return estimate(problem, self.gpu, footprint, work, self._grid(problem))

    def _grid(self, problem: Problem) -> Grid:
        splits = planning.splits_used(self, problem)
        return forward_grid(problem, self.block_m, self.block_n, self.cluster, self.pack, splits)

    @functools.cached_property
    def _model(self) -> tuple[Footprint, Work]:
        return self._footprint(), self.work()

    def _footprint(self, registers: int | None = None) -> Footprint:
        registers = registers or min(self.registers + SPARE_REGISTERS, MAX_REGISTERS)
        return Footprint(self.block_m, self.block_n, self.threads // 32, registers, self.shared_bytes)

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
        """What is compiled in. Classes and configs that differ only in the rest share a source, and so a binary."""
        spec = self.spec._replace(head_dim=self.width, value_dim=self.value_width, group=self.pack)
        compiled = {knob: value for knob, value in self.config.items() if knob != "splits"}
        return f"{str(spec).replace('-g1-', '-').removesuffix('-g1')}; {describe(compiled)}; {self.gpu.target}"

    @functools.cached_property
    def source(self) -> str:
        return render(f"{'backward' if self.spec.backward else 'forward'}/{self.family}.cu.jinja", k=self)

    # Launching

    @functools.cached_property
    def params(self) -> Params:
        return params_for(self.spec, strided=self.strided, logits=self.logits, counter=self.uneven and not self.strided)

    def can_address(self, strides: Strides, rows: int, heads: int, batch: int) -> bool:
        """Whether an aligned tensor with these strides can be used in place."""
        return True

    def blocks(self, tiles: int, sm_margin: int) -> int:
        return tiles

    def tensor_maps(self, problem: Problem, call: Call) -> tuple[TensorMap, ...]:
        """For the first of Q, K, V and O."""
        return ()

    def schedule(self, problem: Problem, call: Call) -> Schedule:
        """The launches for a problem that is not empty."""
        return planning.schedule(self, problem, call)


@dataclass(frozen=True, kw_only=True)
class StridedVariant(Variant):
    """A family with one block for each tile, which finds its rows by pointers and strides."""

    strided: ClassVar[bool] = True

    warps: int

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def estimate(self, problem: Problem, registers: int | None = None) -> Estimate:
        """Decoding should read the cache once for each 64 packed rows. The model takes a second read to hit L2."""
        estimate = super().estimate(problem, registers)
        rereads = self.spec.kvcache and self.block_m < min(problem.seqlen_q * self.pack, 64)
        return estimate._replace(ms=estimate.ms * REREAD_HANDICAP) if rereads else estimate


def describe(config: Mapping[str, object]) -> str:
    """A config on one line, each knob as `--set` takes it."""
    knobs = (f"{knob}={str(value).lower()}" for knob, value in config.items() if knob != "family")
    return " ".join((str(config["family"]), *knobs))
