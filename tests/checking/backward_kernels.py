"""The few small backward kernels that the correctness check's tests share."""

import functools

import pytest

from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from tests.kernels.targets import large

PINS = {
    "tcgen05": {"stages": 2, "bulk_add": True, "l2_hints": False},
    "wgmma": {"block_m": 64, "block_n": 128, "stages": 2, "bulk_add": True},
    "mma": {"block_m": 32, "block_n": 32, "warps": 2, "slices": 1, "stages": 2},
    "simt": {"block_m": 16, "block_n": 16, "warps": 2},
}
GPU_OF = {"tcgen05": "b200", "wgmma": "h100", "mma": "a100", "simt": "a100"}
CLASSES = {
    "causal": {"causal": True},
    "scores": {"window": (9, 9), "softcap": 30, "alibi": True, "sinks": True},
    "bias": {"mask": "bias"},
    "varlen": {"varlen": True, "causal": True, "sinks": True},
}


def marks(family, quick=True):
    """The default run has time for only a few tests on Blackwell, which do not come this way."""
    return () if quick and family != "tcgen05" else pytest.mark.slow


every_family = pytest.mark.parametrize("family", [pytest.param(family, marks=marks(family)) for family in PINS])


@functools.cache
def kernel(family, name):
    """In bf16, whose tolerance is the widest."""
    problem = large("bf16", 16, backward=True, **CLASSES[name])
    return variants(problem, GPUS[GPU_OF[family]], {"family": family, **PINS[family]})[0]


def device_of(variant):
    return EmulatedDevice("emu", variant.gpu)
