"""The GPUs and families that every test of the forward kernels runs on, and the few kernels that those tests share."""

import functools
from typing import NamedTuple

import pytest

import flashgen
from flashgen.compiler import compile_source
from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import GPUS
from flashgen.kernels import FAMILIES, families, variants
from flashgen.problem import Problem

DTYPES = ("fp16", "bf16", "tf32", "fp32")


class Target(NamedTuple):
    gpu: str
    family: str

    def __str__(self):
        return f"{self.gpu}-{self.family}"

    @property
    def dtypes(self):
        return [dtype for dtype in DTYPES if self.family in families(large(dtype).spec, GPUS[self.gpu])]

    def prefer(self, dtype):
        """That precision, or fp16 where the target lacks it."""
        return dtype if dtype in self.dtypes else "fp16"

    def device(self):
        """A fresh device, with its own memory and statistics."""
        return EmulatedDevice(f"emu:{self.gpu}", GPUS[self.gpu])

    def variant(self, dtype="fp16", head_dim=64, causal=False, **pins):
        return _variant(self, dtype, head_dim, bool(causal), **pins)

    def load(self, problem, **pins):
        """Every problem of one precision, head dim and mask gets the same binary, so that few are compiled."""
        config = self.variant(problem.dtype, problem.head_dim, problem.causal, **pins).config
        return flashgen.load(problem, device=f"emu:{self.gpu}", config=config)


HOPPER = Target("h100", "wgmma")
TARGETS = [
    HOPPER,
    Target("a100", "mma"),
    Target("t4", "mma"),
    Target("a100", "simt"),
]
ONE_FOR_EACH_FAMILY = list({target.family: target for target in reversed(TARGETS)}.values())

every_target = pytest.mark.parametrize("target", TARGETS, ids=str)
every_family = pytest.mark.parametrize("target", ONE_FOR_EACH_FAMILY, ids=str)


def large(dtype="fp16", head_dim=64, causal=False, **features):
    """A problem that fills any GPU."""
    return Problem(batch=4, heads=32, seqlen_q=4096, head_dim=head_dim, dtype=dtype, causal=causal, **features)


def build(variant):
    return compile_source(variant.source, variant.target)


@functools.cache
def _variant(target, dtype, head_dim, causal, **pins):
    usual = FAMILIES["wgmma"].default_knobs if target == HOPPER else {}  # its whole space takes seconds to rank
    return variants(large(dtype, head_dim, causal), GPUS[target.gpu], {"family": target.family, **usual, **pins})[0]
