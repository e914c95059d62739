"""What the correctness check cannot show of backward kernels: exact values, huge or falling offsets, and scratch."""

import dataclasses
import itertools

import numpy as np
import pytest

import flashgen
from flashgen.kernels import Call, Strides
from tests.checking.backward_kernels import GPU_OF, device_of, every_family, kernel
from tests.kernels.plain import TYPES, normal
from tests.kernels.targets import build, large

BF16 = TYPES["bf16"]


def gradients(family, name, dout, q, k, v, **options):
    """From the family's own forward pass, widened."""
    variant = kernel(family, name)
    device, features = f"emu:{GPU_OF[family]}", {"causal": name == "causal"}
    problem = large("bf16", 16, **features, mask="bias" if name == "bias" else None)
    out, lse = flashgen.load(problem, device=device, config={"family": family})(q, k, v, return_lse=True, **options)
    backward = flashgen.load(dataclasses.replace(problem, backward=True), device=device, config=variant.config)
    return [x.astype(np.float64) for x in backward(dout, q, k, v, out, lse, **options)[:3]]


@every_family
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_a_huge_score_keeps_all_of_its_rows_weight(family, scale):
    """One ulp of this LSE is thousands, so it cancels the logit only if both were rounded alike."""
    q = np.full((1, 1, 1, 16), 133120, BF16)
    k = np.concatenate([q, -q], axis=1)
    dout, _, v = normal(1, 2, dtype="bf16", head_dim=16)
    _, _, dv = gradients(family, "causal", dout, q, k, v, scale=scale)
    winner = int(scale < 0)
    np.testing.assert_array_equal(dv[:, winner], dout[:, 0].astype(np.float64))
    assert not dv[:, 1 - winner].any()


@pytest.mark.slow
@every_family
def test_a_row_filled_with_the_lowest_float_shares_its_gradient_evenly(family):
    q, k, v = normal(1, 4, dtype="bf16", head_dim=16)
    mask = np.full((1, 4), np.finfo(np.float32).min)
    _, _, dv = gradients(family, "bias", q, q, k, v, mask=mask)
    np.testing.assert_array_equal(dv, np.repeat(q.astype(np.float64), 4, axis=1) / 4)


class Run:
    """A backward call on memory that exists only where it is written."""

    def __init__(self, variant, problem, call, arrays):
        self.device = device_of(dataclasses.replace(variant, gpu=dataclasses.replace(variant.gpu, memory_bytes=2**42)))
        self.call, self.addresses = call, {}
        for name, values in arrays.items():
            steps = call.strides["q"] if values.ndim == 4 else ()
            span = sum((size - 1) * step for size, step in zip(values.shape, steps, strict=False))
            self.addresses[name] = self.device.allocate(2 * span + values.nbytes)
            for at, piece in self._pieces(name, values):
                self.device.upload(at, piece)
        schedule = variant.schedule(problem, call)
        run = schedule.bind(lambda launch: self.device.bind(build(variant), launch), list(arrays))
        run(0, self.device.allocate(schedule.scratch_bytes), *self.addresses.values())

    def _pieces(self, name, values):
        if values.ndim < 4:
            return [(self.addresses[name], values)]
        places = np.ndindex(values.shape[:3])
        return [(self.addresses[name] + 2 * int(np.dot(at, self.call.strides["q"])), values[at]) for at in places]

    def read(self, name, like):
        values = np.empty_like(like)
        for at, piece in self._pieces(name, values):
            self.device.download(at, piece)
        return values.astype(np.float64)


def arrays_for(shape):
    """O and the LSE need not be true for the results to be comparable."""
    random = np.random.default_rng(0)
    names = "q", "k", "v", "out", "dout", "dq", "dk", "dv"
    tensors = {name: random.standard_normal((*shape, 16)).astype(BF16) for name in names}
    return tensors | {"lse": np.full((shape[0], shape[2], shape[1]), 6, np.float32)}


def call_with(strides, **fields):
    return Call(dict.fromkeys(("q", "k", "v", "out", "dout", "dq", "dk", "dv"), strides), deterministic=True, **fields)


@every_family
@pytest.mark.parametrize("axis", Strides._fields)
def test_a_huge_stride_gives_the_bits_of_a_compact_copy(family, axis):
    variant = kernel(family, "causal")
    shape = {"batch": (3, 2, 1), "row": (1, variant.block_n + 1, 1), "head": (1, 2, 3)}[axis]
    problem = flashgen.Problem(
        batch=shape[0], seqlen_q=shape[1], heads=shape[2], head_dim=16, dtype="bf16", causal=True, backward=True
    )
    compact, arrays = Strides(16 * shape[1] * shape[2], 16 * shape[2], 16), arrays_for(shape)
    huge = compact._replace(**{axis: 2**28 if axis == "row" else 2**32 + 64})
    runs = [Run(variant, problem, call_with(strides), arrays) for strides in (compact, huge)]
    for name in ("dq", "dk", "dv"):
        expected = runs[0].read(name, arrays[name])
        assert np.isfinite(expected).all() and expected.any()
        np.testing.assert_array_equal(runs[1].read(name, arrays[name]), expected)


@every_family
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_offsets_that_fall_or_leave_the_buffers_neither_stray_nor_hang(family, seed):
    """Only the device sees them. The emulator reports a stray access, and a turn that never comes."""
    variant, random = kernel(family, "varlen"), np.random.default_rng(seed)
    total = 3 * variant.block_n
    problem = flashgen.Problem(
        batch=4, heads=1, seqlen_q=total, head_dim=16, dtype="bf16", causal=True, sinks=True, varlen=True, backward=True
    )
    offsets = random.integers(-total // 4, total * 5 // 4, (2, 5)).astype(np.int32)
    small = {
        "cu_seqlens_q": offsets[0],
        "cu_seqlens_k": offsets[1],
        "sinks": np.zeros(1, "f4"),
        "dsinks": np.ones(1, "f4"),
    }
    arrays = arrays_for((1, total, 1)) | small
    run = Run(variant, problem, call_with(Strides(0, 16, 16), total_q=total, capacity=total), arrays)
    for name in ("q", "k", "v", "out", "dout"):
        np.testing.assert_array_equal(run.read(name, arrays[name]), arrays[name].astype(np.float64))


@every_family
def test_deterministic_scratch_is_linear_in_the_length(family):
    variant, call = kernel(family, "causal"), call_with(Strides(2**36, 512, 16))
    problems = [
        dataclasses.replace(large("bf16", 16, True, backward=True), batch=1, seqlen_q=length, seqlen_k=length)
        for length in (2**15, 2**16, 2**17)
    ]
    sizes = [variant.schedule(problem, call).scratch_bytes for problem in problems]
    assert all(1.99 < longer / shorter <= 2 for shorter, longer in itertools.pairwise(sizes))
    assert sizes[0] < problems[0].nbytes
