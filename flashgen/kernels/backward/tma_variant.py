"""The base class of the backward kernels in which one thread loads every tile by TMA."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from flashgen.kernels import tma
from flashgen.kernels.backward.tiling import TensorCoreBackward
from flashgen.kernels.call import Call, Strides
from flashgen.launch import TensorMap
from flashgen.problem import Problem


@dataclass(frozen=True, kw_only=True)
class TmaBackward(TensorCoreBackward):
    default_knobs: ClassVar[Mapping[str, int]] = {"l2_hints": False}
    kv_loader = "tma"
    async_mma = True
    has_stmatrix = True
    blocks_per_sm = 1

    overlap: bool  # whether the exponentials are taken before dP is awaited
    bulk_add: bool  # whether dQ is added by TMA from shared memory, and not by the warps from their registers

    @property
    def warps_add_dq(self) -> bool:
        return not self.bulk_add

    @property
    @abstractmethod
    def has_dout_pipeline(self) -> bool:
        """Returns whether dO has stages of its own. Otherwise it follows Q in each stage."""

    @property
    @abstractmethod
    def offsets(self) -> dict[str, int]:
        """Returns where each part of shared memory starts. K and V are first, and the WorkInfo is last."""

    @property
    def shared_bytes(self) -> int:
        return self.offsets["work_info"] + self.work_info_bytes

    def can_address(self, strides: Strides, rows: int, heads: int, batch: int) -> bool:
        return tma.can_map(strides, rows, heads, batch)

    def tensor_maps(self, problem: Problem, call: Call) -> tuple[TensorMap, ...]:
        """Returns the maps of Q, K, V and dO."""
        queries, keys = tma.extents(problem, call)
        return (
            tma.tensor_map(self.layouts["Q"], 2, (self.width, *queries), call.strides["q"]),
            tma.tensor_map(self.layouts["K"], 2, (self.width, *keys), call.strides["k"]),
            tma.tensor_map(self.layouts["V"], 2, (self.value_width, *keys), call.strides["v"]),
            tma.tensor_map(self.layouts["O"], 2, (self.value_width, *queries), call.strides["dout"]),
        )
