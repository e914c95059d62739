"""A dense bias of any strides and alignment, which reaches the forward kernels through shared memory."""

import functools

import numpy as np
import pytest

from flashgen.compiler import compile_source
from flashgen.doctor import instructions
from flashgen.gpus import GPUS
from flashgen.kernels import Call, kernel_strides, variants
from flashgen.problem import Problem
from tests.kernels.plain import TYPES, assert_close, normal, plain_attention
from tests.kernels.targets import Target, build

WGMMA = {"family": "wgmma", "block_m": 64, "block_n": 32, "stages": 2, "lazy_rescale": True, "persistent": True}
NARROW = {**WGMMA, "late_wait": True, "cluster": 1, "polynomial_eighths": 0, "l2_hints": False}
MMA = {"family": "mma", "block_m": 32, "block_n": 32, "warps": 2, "stages": 2, "q_in_registers": False}
TCGEN05 = {"family": "tcgen05", "block_m": 128, "block_n": 32, "stages": 2, "cluster": 1}
PACKED = {"pack_gqa": True, "splits": 2}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def laid_out(values, order, pad=0, lead=0):
    """A copy whose axes lie in this order, with NaN before it and after each run of the innermost axis. It ends where
    its memory does, so the emulator reports a read past it."""
    strides, span = [0] * 4, 1
    for axis in reversed(order):
        strides[axis], span = span, span * values.shape[axis] + (pad if span == 1 else 0)
    strides = [stride * (size > 1) for stride, size in zip(strides, values.shape, strict=True)]
    memory = np.full(lead + np.dot(strides, np.subtract(values.shape, 1)) + 1, np.nan, values.dtype)
    np.ndarray(values.shape, values.dtype, memory, lead * values.itemsize, np.multiply(strides, values.itemsize))[:] = (
        values
    )
    return memory, lead * values.itemsize, strides


def run(variant, binary, device, problem, q, k, v, bias):
    memory, offset, bias_strides = bias
    out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    lse = np.zeros((problem.batch, problem.heads, problem.seqlen_q), np.float32)
    arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "mask": memory}
    strides = {name: [step // x.itemsize for step in x.strides] for name, x in arrays.items()} | {"mask": bias_strides}
    call = Call(kernel_strides(problem.spec, strides), scalars={"bias_is_fp32": memory.itemsize == 4})
    schedule = variant.schedule(problem, call)
    addresses = {name: device.allocate(x.nbytes) for name, x in arrays.items()}
    for name, x in arrays.items():
        device.upload(addresses[name], x)
    addresses["mask"] += offset
    launch = schedule.bind(functools.partial(device.bind, binary), list(addresses))
    launch(0, device.allocate(schedule.scratch_bytes), *addresses.values())
    device.download(addresses["out"], out)
    device.download(addresses["lse"], lse)
    return out, lse


@pytest.mark.parametrize(
    ("gpu", "pins", "fields"),
    [
        ("h100", NARROW, {"dtype": "bf16"}),
        ("a100", MMA | PACKED | {"block_m": 16}, {"causal": True}),
        slow("h100", NARROW | PACKED | {"block_m": 128, "block_n": 48}, {"window": (30, 9)}),
        slow("b200", TCGEN05, {"dtype": "bf16"}),
        slow("b300", TCGEN05 | PACKED | {"block_m": 256, "block_n": 64}, {"window": (30, 9)}),
        slow("h100", WGMMA, {"value_dim": 320}),
        slow("a100", MMA | {"block_m": 64, "block_n": 48, "stages": 1}, {"dtype": "bf16", "softcap": 2.0}),
        slow("a100", MMA | {"stages": 1, "q_in_registers": True}, {"dtype": "tf32"}),
        slow("t4", MMA | {"stages": 1}, {}),
        slow("a100", {"family": "simt", "block_m": 16, "block_n": 32, "warps": 4}, {}),
    ],
    ids=lambda x: "-".join(map(str, x.values())) if isinstance(x, dict) else x,
)
def test_every_layout_of_a_bias_gives_the_exact_result(gpu, pins, fields):
    def problem(seqlen_k):
        sizes = {"batch": 2, "heads": 2, "kv_heads": 1, "seqlen_q": 19, "seqlen_k": seqlen_k, "head_dim": 16}
        return Problem(**sizes | {"dtype": "fp16"} | fields, mask="bias", dense_mask=True)

    variant = variants(problem(4096), GPUS[gpu], {"pack_gqa": False, "splits": 1} | pins)[0]
    binary, device, random = build(variant), Target(gpu, pins["family"]).device(), np.random.default_rng(0)
    dtype, options = variant.spec.dtype, {name: x for name, x in fields.items() if name not in ("dtype", "value_dim")}
    rows_first, heads_last = (0, 1, 2, 3), (0, 2, 3, 1)
    for shape, bias_type, layout in [
        ((2, 2, 19, 104), dtype, (rows_first, 8)),  # These two are made of chunks.
        ((1, 2, 19, 36), "fp32", (rows_first,)),
        ((2, 1, 19, 49), dtype, (rows_first,)),  # These have odd rows, a key stride, and an odd address.
        ((1, 2, 19, 35), dtype, (heads_last, 1)),
        ((1, 1, 19, 40), dtype, (rows_first, 0, 1)),
        ((2, 2, 19, 33), "fp32", ((1, 0, 3, 2),)),
    ]:
        q, k, v = normal(19, shape[3], dtype=dtype, head_dim=16, batch=2, heads=2, kv_heads=1)
        v = np.tile(v, variant.spec.value_dim // 16)
        bias = np.where(random.random(shape) < 0.8, 2 * random.standard_normal(shape), -np.inf).astype(TYPES[bias_type])
        bias[:, :, 3] = bias[..., 5] = -np.inf
        exact = plain_attention(q, k, v, mask=bias, **options)
        k[:, 5] = np.nan  # A hidden score is replaced, and not added to.
        assert_close(run(variant, binary, device, problem(shape[3]), q, k, v, laid_out(bias, *layout)), exact, dtype)


def test_a_copy_of_half_a_word_leaves_zeros_in_the_other_half():
    """The manual says that the bytes past a cp.async's source size are filled with zeros."""
    (form,) = (form for form in instructions.INSTRUCTION_PROBES if form.template == "cp_async_word")
    words = instructions.run(Target("a100", "mma").device(), form, compile_source(form.source, GPUS["a100"].target))
    sources = instructions._inputs(None).view(np.uint32)[: 3 * 128 : 3]
    np.testing.assert_array_equal(words, sources & np.resize([0, 0xFFFF, 0xFFFFFFFF], 128))
