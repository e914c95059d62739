"""The correctness check of the append and merge kernels, which are in the binary of the copies."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.correctness import run_guarded
from flashgen.checking.layout import Guarded
from flashgen.checking.reference import NUMPY_TYPES
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import KernelError
from flashgen.kernels.append import plan_append
from flashgen.kernels.copy import MAX_STATES, NamedView, View
from flashgen.kernels.merge import plan_merge
from flashgen.launch import Schedule

Array = NDArray[Any]
# The error of one rounding, relative to the value and then at least.
_ROUNDING = {
    "float16": (2**-11, 2**-25),
    "bfloat16": (2**-8, 0),
    "float32": (2**-24, 0),
    "float8_e4m3fn": (2**-4, 2**-10),
}
_ARITHMETIC = 2**-17  # the error of a few dozen fp32 operations on the inputs, which are below 8
_ROTARY_DIM = 32
_WIDTH = 44  # every other row of 16-bit elements is misaligned, and each ends in part of a chunk


def check_copies(device: Device, binary: Binary) -> float:
    """Returns the worst ratio of error to tolerance. Raises KernelError if it is above 1, or a kernel misbehaves."""
    cases = {
        "an append by slot": functools.partial(_append, "fp8", "fp8", None),
        "an append with rotary embedding": functools.partial(_append, "fp16", "fp16", False),
        "an append with interleaved rotary embedding": functools.partial(_append, "fp32", "fp32", True),
        "an append that quantises": functools.partial(_append, "bf16", "fp8", True),
        **{f"a merge in {dtype}": functools.partial(_merge, dtype) for dtype in ("fp16", "bf16")},
    }
    worst = 0.0
    for name, case in cases.items():
        if not (ratio := case(device, binary)) <= 1:
            raise KernelError(f"wrong result: the error of {name} is {ratio:.3g} times the tolerance")
        worst = max(worst, ratio)
    return worst


def _normal(dtype: str, *shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(NUMPY_TYPES[dtype])


def _views(buffers: Mapping[str, Guarded]) -> dict[str, NamedView]:
    return {
        name: NamedView(
            name, View((1, 1, 1, *one.values.shape)[-4:], (0, 0, 0, *one.strides)[-4:]), one.values.dtype.name
        )
        for name, one in buffers.items()
    }


def _error(
    device: Device, binary: Binary, schedule: Schedule, buffers: Mapping[str, Guarded], exact: Mapping[str, Array]
) -> float:
    """Runs the launches, and compares the buffers that have exact values with those."""
    run_guarded(device, binary, schedule, buffers)
    ratios = []
    for name, wanted in exact.items():
        found = buffers[name].take_values(name)
        relative, least = _ROUNDING[found.dtype.name]
        ratios.append(np.max(abs(found.astype(float) - wanted) / (relative * abs(wanted) + least + _ARITHMETIC)))
    return float(np.max(ratios))


def _append(dtype: str, cache_dtype: str, interleaved: bool | None, device: Device, binary: Binary) -> float:
    """Puts three tokens into slots 5, 0 and 1: as they are by slot, or rotated and through a block table."""
    arrays = {name: _normal(cache_dtype, 3, 2, 2, _WIDTH, seed=seed) for seed, name in enumerate("kv")}
    arrays |= {name: _normal(dtype, 1, 3, 2, _WIDTH, seed=seed) for seed, name in enumerate(("new_k", "new_v", "q"))}
    exact = {name: values.astype(float) for name, values in arrays.items()}
    if interleaved is None:
        arrays["slots"] = np.array([5, 0, 1], np.int64)
    else:
        angles = _normal("fp32", 4, _ROTARY_DIM // 2)
        arrays |= {"rotary_cos": np.cos(angles), "rotary_sin": np.sin(angles), "rotated_q": arrays["new_v"]}
        arrays |= {"seqused_k": np.array([1], np.int32), "block_table": np.array([[2, 0]], np.int32)}
        a, b = np.arange(_ROTARY_DIM).reshape(-1, 2).T if interleaved else np.arange(_ROTARY_DIM).reshape(2, -1)
        cos, sin = (arrays[name][1:, None] for name in ("rotary_cos", "rotary_sin"))
        exact["rotated_q"] = exact.pop("q")
        for x in exact["new_k"], exact["rotated_q"]:
            x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    descales = (1.0, 1.0) if dtype == cache_dtype else (0.25, 2.0**-8)  # the second saturates
    for name, descale in zip("kv", descales, strict=True):
        exact[name][[2, 0, 0], [1, 0, 1]] = np.clip(exact.pop(f"new_{name}")[0] / descale, -448, 448)

    buffers = {name: Guarded.holding(values) for name, values in arrays.items()}
    launch = plan_append(_views(buffers), 6, descales, bool(interleaved), q_advances=True)
    return _error(device, binary, Schedule((launch,), {}), buffers, exact)


def _merge(dtype: str, device: Device, binary: Binary) -> float:
    """Merges more states than one launch takes. The first saw no key."""
    outs, lses = _normal(dtype, MAX_STATES + 1, 2, 3, 2, _WIDTH), _normal("fp32", MAX_STATES + 1, 2, 3, 2, 1)
    lse = np.logaddexp.reduce(lses[1:].astype(float))
    exact = {"out": (np.exp(lses[1:] - lse) * outs[1:].astype(float)).sum(0), "lse": lse}
    outs[0], lses[0] = np.nan, -np.inf

    buffers = {"out": Guarded.holding(outs[0]), "lse": Guarded.holding(lses[0])}
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        buffers |= {f"outs[{index}]": Guarded.holding(out), f"lses[{index}]": Guarded.holding(lse)}
    views = [*_views(buffers).values()]
    merged, *states = zip(views[::2], views[1::2], strict=True)
    return _error(device, binary, plan_merge(states, merged), buffers, exact)
