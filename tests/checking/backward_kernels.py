"""The few small backward kernels that the correctness check's tests share."""

import functools

from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from tests.kernels.targets import large

PINS = {
    "wgmma": {"block_m": 64, "block_n": 128, "stages": 2, "bulk_add": True},
    "mma": {"block_m": 32, "block_n": 32, "warps": 2, "slices": 1, "stages": 2},
    "simt": {"block_m": 16, "block_n": 16, "warps": 2},
}
CLASSES = {
    "causal": {"causal": True},
    "scores": {"window": (9, 9), "softcap": 30, "alibi": True, "sinks": True},
    "bias": {"mask": "bias"},
    "varlen": {"varlen": True, "causal": True, "sinks": True},
}


@functools.cache
def kernel(family, name):
    """In bf16, whose tolerance is the widest."""
    problem = large("bf16", 16, backward=True, **CLASSES[name])
    return variants(problem, GPUS["h100" if family == "wgmma" else "a100"], {"family": family, **PINS[family]})[0]


def device_of(variant):
    return EmulatedDevice("emu", variant.gpu)
