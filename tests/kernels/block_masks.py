"""Block-sparse calls, launched straight from their schedules so that a test sees the scratch and the traffic."""

import functools
from typing import NamedTuple

import numpy as np

from flashgen.compiler import compile_source
from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import GPUS
from flashgen.kernels import FAMILIES, Call, kernel_strides, variants
from tests.kernels.plain import TYPES

DEVICES = {GPUS[name].name: EmulatedDevice(f"emu:{name}", GPUS[name]) for name in ("b200", "h100", "a100")}
_compiled = functools.cache(compile_source)


class Run(NamedTuple):
    arrays: dict  # the outputs, and the scratch as bytes
    stats: dict  # by entry point
    values: dict  # the numbers in Params

    def scratch(self, name, *shape):
        return self.arrays[name].view(np.int32).reshape(shape)


def kernel(problem, gpu, family, **knobs):
    """Returns the first feasible variant with these knobs, without ranking the whole space."""
    usual = FAMILIES[family].default_knobs if not problem.backward else {}
    usual = {knob: value for knob, value in usual.items() if knob in FAMILIES[family].space_for(problem.spec)}
    return variants(problem, GPUS[gpu], {"family": family, **usual, **knobs})[0]


def launch(variant, problem, arrays, scalars=None, seed=None, only_lists=False, **call):
    """Runs the call's launches, or with `only_lists` those that come before the attention kernels."""
    spec, device = problem.spec, DEVICES[variant.gpu.name]
    arrays, scalars = dict(arrays), dict(scalars or {})
    for name, value in problem.captured.items():
        (arrays if name in spec.args else scalars).setdefault(name, value)
    q = arrays["q"]
    if problem.backward:
        arrays |= {f"d{name}": np.full_like(arrays[name], np.nan) for name in "qkv"}
    else:
        arrays["out"] = np.full((*q.shape[:-1], problem.value_dim), np.nan, TYPES[problem.dtype])
        arrays["lse"] = np.full((*q.shape[:-3], q.shape[-2], q.shape[-3]), np.nan, np.float32)
    arrays = {name: np.array(values, order="C") for name, values in arrays.items()}
    steps = {name: [step // x.itemsize for step in x.strides] for name, x in arrays.items()}
    if "mask" in arrays:
        steps["mask"] = [step * (size > 1) for step, size in zip(steps["mask"], arrays["mask"].shape, strict=True)]
    shapes = {name: x.shape for name, x in arrays.items() if spec.args[name].sized}
    scalars = {scalar.name: scalar.default for scalar in spec.scalars} | scalars
    schedule = variant.schedule(problem, Call(kernel_strides(spec, steps), scalars=scalars, shapes=shapes, **call))

    # Each buffer is an allocation of its own, so that the emulator finds a read past any of them.
    arrays |= {name: np.full(nbytes, 0xFF, np.uint8) for name, nbytes in schedule.scratch.items()}
    addresses = {name: device.allocate(x.nbytes) for name, x in arrays.items()}
    for name, values in arrays.items():
        device.upload(addresses[name], values)
    stats, binary, device.seed = {}, _compiled(variant.source, variant.target), seed
    for one in schedule.launches:
        if only_lists and one.entry in ("prepare_rows", "query_gradients", "attention_forward"):
            break
        device.bind(binary, one)(0, *[addresses.get(name, 0) for name in one.buffers])
        stats[one.entry] = device.stats
    for name, address in addresses.items():
        if name in spec.outputs or name in schedule.scratch:
            device.download(address, arrays[name])
        device.free(address)
    return Run(arrays, stats, {scalar.name: scalar.value for scalar in schedule.launches[-1].scalars})


def evaluate(mask_mod, batch, heads, seqlen_q, seqlen_k, first_query=0):
    """Returns a mask function's value at every score."""
    b, h, q, kv = np.ogrid[:batch, :heads, first_query : first_query + seqlen_q, :seqlen_k]
    return np.broadcast_to(mask_mod(b, h, q, kv), (batch, heads, seqlen_q, seqlen_k))


def lists_of(classes):
    """Returns the lists of blocks whose classes are 0 (empty), 1 (partial) and 2 (full), each in a shuffled order."""
    random, lists = np.random.default_rng(0), {}
    for prefix, wanted in ("kv", 1), ("full_kv", 2):
        lists[f"{prefix}_num_blocks"] = (classes == wanted).sum(-1).astype(np.int32)
        lists[f"{prefix}_indices"] = np.argsort((classes != wanted) + random.random(classes.shape)).astype(np.int32)
    return lists


def expand(classes, size, seqlen_q, seqlen_k):
    return classes.repeat(size[0], -2).repeat(size[1], -1)[..., :seqlen_q, :seqlen_k]


def tile_classes(mask, block_m, block_n):
    """Returns the exact class of each tile. One that reaches past the last key is never full."""
    rows, keys = mask.shape[-2:]
    starts = np.arange(0, rows, block_m), np.arange(0, keys, block_n)
    shown, whole = (
        op.reduceat(op.reduceat(mask, starts[0], -2), starts[1], -1) for op in (np.logical_or, np.logical_and)
    )
    return shown.astype(int) + (whole & (starts[1] + block_n <= keys))
