"""Runs what another compiler produced, after checking that it holds the forms under test."""

import re

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from flashgen.emulator import Hazard, Program
from tests.emulator.harness import Tiled, launch

STORAGE = {"fp16": np.float16, "bf16": bfloat16, "fp32": np.float32, "fp8e4nv": float8_e4m3fn}
SWIZZLES = (0, 32, 64, 128)  # by the driver's enumeration


def whole_numbers(dtype, *shapes, limit=50):
    """Small enough for every product and sum to be exact, so that results are compared with no tolerance."""
    generator = np.random.default_rng(0)
    return [generator.integers(-limit, limit, shape).astype(STORAGE[dtype]) for shape in shapes]


def assert_uses(ptx, uses):
    """Each string is some of the parts of one opcode."""
    opcodes = [set(opcode.split(".")) for opcode in set(re.findall(r"\b[a-z]\w+(?:\.[\w:]+)+", ptx))]
    for form in uses:
        parts = set(form.split())
        assert any(parts <= opcode and ("trans" in parts) == ("trans" in opcode) for opcode in opcodes), form


def described(kernel, *arrays):
    """Triton's tensor descriptors: each is a map, then its sizes and its strides."""
    values = []
    for array, layout in zip(arrays, kernel.metadata.tensordesc_meta, strict=True):
        strides = [(stride // array.itemsize).to_bytes(8, "little") for stride in array.strides]
        values += [Tiled(array, tuple(layout["block_size"]), SWIZZLES[layout["swizzle"]]), *array.shape, *strides]
    return values


def run(kernel, *values, uses, blocks=1, edit=str, **options):
    """Launch a Triton kernel. `uses` lists what the test is there to exercise."""
    ptx, metadata = kernel.asm["ptx"], kernel.metadata
    assert_uses(ptx, uses)
    shape = {"blocks": blocks, "threads": 32 * metadata.num_warps, "shared_bytes": metadata.shared}
    gpu = {80: "a100", 89: "rtx4090", 90: "h100", 100: "b200", 103: "b300"}[metadata.target.arch]
    launch(Program(edit(ptx)), *values, entry=metadata.name, gpu=gpu, **shape, **{"tcgen05_fences": False, **options})


def passes(check):
    try:
        return check()
    except Hazard:
        return False


def swap_offsets(read_descriptor):
    return lambda bits: (read := read_descriptor(bits))._replace(leading=read.stride, stride=read.leading)
