"""The base class of Hopper's forward kernels."""

from dataclasses import dataclass

from flashgen.gpus import Gpu
from flashgen.kernels.tma_variant import TmaVariant
from flashgen.problem import AttentionSpec


@dataclass(frozen=True, kw_only=True)
class HopperVariant(TmaVariant):
    has_stmatrix = True

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if gpu.capability != 90:
            return f"wgmma is Hopper's alone, and {gpu.name} is {gpu.target}; use the mma family"
        return super().unsupported_reason(spec, gpu)

    @property
    def scores_per_thread(self) -> int:
        return self.block_n // 2
