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

    def block_m(self, rows):
        """The family's shortest tile that has this many rows."""
        return min(height for height in FAMILIES[self.family].space["block_m"] if height >= rows)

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
BLACKWELL = Target("b200", "tcgen05")
BLACKWELL_ULTRA = Target("b300", "tcgen05")
TARGETS = [
    BLACKWELL,
    HOPPER,
    Target("a100", "mma"),
    Target("t4", "mma"),
    Target("a100", "simt"),
]
ONE_FOR_EACH_FAMILY = list({target.family: target for target in reversed(TARGETS)}.values())


def case(target, *values):
    """A test's parameters. The default run has time for only a few tests on Blackwell, which do not come this way."""
    return pytest.param(target, *values, marks=pytest.mark.slow if target.family == BLACKWELL.family else ())


def on(*targets):
    return pytest.mark.parametrize("target", [case(target) for target in targets], ids=str)


every_target = on(*TARGETS)
every_family = on(*ONE_FOR_EACH_FAMILY)


def large(dtype="fp16", head_dim=64, causal=False, **features):
    """A problem that fills any GPU."""
    return Problem(batch=4, heads=32, seqlen_q=4096, head_dim=head_dim, dtype=dtype, causal=causal, **features)


def build(variant):
    return compile_source(variant.source, variant.target)


@functools.cache
def _variant(target, dtype, head_dim, causal, **pins):
    family = FAMILIES[target.family]
    usual = family.default_knobs if family.async_mma else {}  # the whole space of one of these takes seconds to rank
    return variants(large(dtype, head_dim, causal), GPUS[target.gpu], {"family": target.family, **usual, **pins})[0]
