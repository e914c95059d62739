"""Prints the emulator's speed on real kernels: `python -m tests.emulator.speed`."""

import time

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from flashgen.compiler import compile_source
from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import GPUS
from flashgen.kernels import Call, Strides, variants
from flashgen.problem import Problem

HEAD_DIM, KEYS = 128, 512


def measure(family, dtype, storage, blocks, model):
    gpu, block_n = GPUS[model], 128 if family in ("wgmma", "tcgen05") else 64
    problem = Problem(batch=1, heads=blocks, seqlen_q=128, seqlen_k=KEYS, head_dim=HEAD_DIM, dtype=dtype)
    variant = next(v for v in variants(problem, gpu) if (v.family, v.block_m) == (family, 128) and v.block_n <= block_n)
    binary, device = compile_source(variant.source, variant.target), EmulatedDevice("emu", gpu)
    data = np.random.default_rng(0).normal(size=(blocks, KEYS, HEAD_DIM)).astype(storage)
    buffers = {name: device.allocate(4 * data.size) for name in ("q", "k", "v", "out")}
    for name in "qkv":
        device.upload(buffers[name], data)
    scalars = {"value_scale": 1.0, "out_is_fp16": 0}  # for FP8
    call = Call(dict.fromkeys(buffers, Strides(0, HEAD_DIM, KEYS * HEAD_DIM)), scalars=scalars)
    (launch,) = variant.schedule(problem, call).launches

    start = time.process_time()
    launcher = device.bind(binary, launch)
    decoded = time.process_time()
    launcher(0, *(buffers.get(name, 0) for name in launch.buffers))
    seconds = time.process_time() - decoded
    rate = f"{device.stats.instructions / seconds:,.0f} warp-instructions a second"
    print(f"{dtype} {variant}, {blocks} blocks: decoded in {decoded - start:.2f} s, ran in {seconds:.2f} s, {rate}")


if __name__ == "__main__":
    for count in (1, 8, 32):
        measure("mma", "bf16", bfloat16, count, "a100")
    measure("simt", "fp32", np.float32, 8, "a100")
    for count in (1, 8, 32):
        measure("wgmma", "bf16", bfloat16, count, "h100")
        measure("tcgen05", "bf16", bfloat16, count, "b200")
    measure("mma", "fp8", float8_e4m3fn, 8, "rtx4090")
    measure("wgmma", "fp8", float8_e4m3fn, 8, "h100")
