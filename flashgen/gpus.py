"""This module holds each GPU's published limits, which bound a kernel and drive the estimator."""

import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from flashgen.errors import DeviceError

KIB, MIB, GIB = 2**10, 2**20, 2**30
REGISTERS_PER_SM = 65536
MAX_REGISTERS = 255


class Architecture(NamedTuple):
    """These are the limits of one SM."""

    shared_per_block: int  # bytes, after the opt-in
    shared_per_sm: int
    threads: int
    fma_lanes: int  # fp32 multiply-adds a clock
    mma_flops: int  # a clock, on mma.sync with 16-bit inputs and fp32 sums
    peak_flops: int  # the same, by the fastest instruction
    exponentials: int = 16  # a clock
    tensor_columns: int = 0  # of tensor memory, each with one word for each of 128 lanes


# Hopper's and data-centre Blackwell's headline rates need wgmma and tcgen05. Their mma.sync rates are not
# published: those two are assumptions, five eighths of 4096 and the A100's rate.
_ARCHITECTURES = {
    75: Architecture(64 * KIB, 64 * KIB, 1024, 64, 1024, 1024),
    80: Architecture(163 * KIB, 164 * KIB, 2048, 64, 2048, 2048),
    86: Architecture(99 * KIB, 100 * KIB, 1536, 128, 1024, 1024),
    87: Architecture(163 * KIB, 164 * KIB, 1536, 128, 2048, 2048),
    89: Architecture(99 * KIB, 100 * KIB, 1536, 128, 1024, 1024),
    90: Architecture(227 * KIB, 228 * KIB, 2048, 128, 2560, 4096),
    100: Architecture(227 * KIB, 228 * KIB, 2048, 128, 2048, 8192, tensor_columns=512),
    103: Architecture(227 * KIB, 228 * KIB, 2048, 128, 2048, 8192, exponentials=32, tensor_columns=512),
    110: Architecture(227 * KIB, 228 * KIB, 2048, 128, 2048, 8192, tensor_columns=512),
    120: Architecture(99 * KIB, 100 * KIB, 1536, 128, 1024, 1024),
}


def usual_target(target: str) -> str:
    """Returns `Gpu.target` of the GPUs that a target is for: sm_100 for both sm_100 and sm_100a."""
    plain = target.rstrip("af")
    return "sm_90a" if plain == "sm_90" else plain


@dataclass(frozen=True)
class Gpu:
    """This describes a GPU model. `capability` is 86 for compute capability 8.6."""

    name: str
    capability: int
    sms: int
    clock_ghz: float
    dram_gb_per_s: float
    l2_bytes: int
    memory_bytes: int

    def __post_init__(self) -> None:
        if self.capability < min(_ARCHITECTURES):
            raise DeviceError(f"{self.name} is sm_{self.capability}: flashgen needs sm_75 (Turing) or later")
        if not all(0 < figure < math.inf for figure in (self.sms, self.clock_ghz, self.dram_gb_per_s)):
            raise DeviceError(f"{self.name} reports no SMs, clock or bandwidth: run `flashgen doctor`")

    @functools.cached_property
    def sm(self) -> Architecture:
        """Returns the limits of this architecture, or of the last one listed before it."""
        return _ARCHITECTURES[max(known for known in _ARCHITECTURES if known <= self.capability)]

    @property
    def mma_flops(self) -> int:
        """Returns the FLOPs of mma.sync for each SM and clock. GeForce cards sum in fp32 at half rate."""
        return self.sm.mma_flops // (2 if "GeForce" in self.name else 1)

    def peak_flops(self, dtype: str) -> int:
        """Returns the FLOPs for each SM and clock of a precision's fastest instruction, which no kernel can beat."""
        if dtype == "fp32":
            return 2 * self.sm.fma_lanes
        if dtype == "tf32":
            return self.sm.peak_flops // 2
        return self.sm.peak_flops * (2 if dtype == "fp8" and self.capability >= 89 else 1)

    @property
    def half_dtype(self) -> str:
        """Returns bf16 if the tensor cores take it, and otherwise fp16."""
        return "bf16" if self.capability >= 80 else "fp16"

    @property
    def target(self) -> str:
        """Returns the architecture that NVRTC compiles for, unless a family names another."""
        return usual_target(f"sm_{self.capability}")

    @property
    def specific_target(self) -> str:
        """Returns the target that has the instructions of this architecture alone, from Hopper on."""
        return f"sm_{self.capability}{'a' * (self.capability >= 90)}"

    @property
    def model(self) -> str:
        """Returns the key that winners are stored under, made of the name, architecture and SM count."""
        name = re.sub(r"[^a-z0-9]+", "-", self.name.lower().removeprefix("nvidia")).strip("-")
        return f"{name}-sm{self.capability}-{self.sms}"


GPUS = {
    "t4": Gpu("Tesla T4", 75, 40, 1.59, 320, 4 * MIB, 16 * GIB),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 1.41, 2039, 40 * MIB, 80 * GIB),
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", 86, 82, 1.695, 936, 6 * MIB, 24 * GIB),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 89, 128, 2.52, 1008, 72 * MIB, 24 * GIB),
    "l40s": Gpu("NVIDIA L40S", 89, 142, 2.52, 864, 96 * MIB, 45 * GIB),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 90, 132, 1.83, 3350, 50 * MIB, 80 * GIB),
    "h200": Gpu("NVIDIA H200", 90, 132, 1.83, 4800, 50 * MIB, 140 * GIB),
    "b200": Gpu("NVIDIA B200", 100, 148, 1.86, 7700, 126 * MIB, 179 * GIB),
    "b300": Gpu("NVIDIA B300 SXM6 AC", 103, 148, 2.032, 7700, 126 * MIB, 268 * GIB),
    "rtx5090": Gpu("NVIDIA GeForce RTX 5090", 120, 170, 2.407, 1792, 96 * MIB, 32 * GIB),
}
