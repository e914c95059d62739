"""Runs a small kernel on NumPy arrays, which it updates in place."""

import functools
from typing import NamedTuple

import numpy as np

from flashgen.compiler import compile_source
from flashgen.emulator import Memory, Program, encode_tensor_map
from flashgen.gpus import GPUS

HEADER = ".version 8.8\n.target sm_80\n.address_size 64\n"


class Tiled(NamedTuple):
    """An array that is passed as a tensor map. `box` has the innermost side last, like the array's shape."""

    array: np.ndarray
    box: tuple
    swizzle: int = 0

    def encode(self, address):
        array = self.array
        sizes, strides, box = array.shape[::-1], array.strides[-2::-1], self.box[::-1]
        return encode_tensor_map(
            address=address, itemsize=array.itemsize, sizes=sizes, strides=strides, box=box, swizzle=self.swizzle
        )


def launch(program, *values, entry="kernel", blocks=1, threads=32, shared_bytes=0, gpu="a100", chosen=None, **options):
    """An array becomes a pointer, an int an `int`, and bytes stay. Parameters left over get zeros."""
    memory = Memory(1 << 30)
    arguments, arrays = [], {}
    for value in values:
        if isinstance(value, np.ndarray | Tiled):
            array = value.array if isinstance(value, Tiled) else value
            address = memory.allocate(array.nbytes)
            memory.write(address, array)
            arrays[address] = array
            arguments.append(value.encode(address) if isinstance(value, Tiled) else address.to_bytes(8, "little"))
        else:
            arguments.append(value if isinstance(value, bytes) else value.to_bytes(4, "little", signed=True))
    arguments += [bytes(size) for size in program.parameter_sizes(entry)[len(arguments) :]]
    grid, block = (shape if isinstance(shape, tuple) else (shape, 1, 1) for shape in (blocks, threads))
    stats = program.run(
        entry,
        grid=grid,
        block=block,
        shared_bytes=shared_bytes,
        arguments=arguments,
        memory=memory,
        gpu=GPUS[gpu],
        blocks=chosen,
        **options,
    )
    for address, array in arrays.items():
        array[...] = memory.read(address, array.nbytes).view(array.dtype).reshape(array.shape)
    return stats


@functools.cache
def compiled(source, gpu="a100"):
    return Program(compile_source(source, GPUS[gpu].target).ptx, source)


def cuda(parameters, body, prelude="", gpu="a100"):
    """A kernel in which `t` is the thread's index."""
    head = f'extern "C" __global__ void kernel({parameters}) {{\nconst int t = threadIdx.x;'
    return compiled(f"{prelude}\n{head}\n{body}\n}}\n", gpu)


def evaluate(instruction, result, *columns):
    """One PTX instruction on each row of the columns. Its result is `d` and its sources are `a`, `b`, `c` and `e`."""
    out = np.zeros(len(columns[0]), result)
    operands = {"d": out, **dict(zip("abce", columns, strict=False))}
    lines = [".reg .b32 i; .reg .b64 p; mov.u32 i, %tid.x;"]
    for name, array in operands.items():
        bits = 8 * array.itemsize
        lines.append(f".reg .b{max(bits, 16)} {name}; .reg .b64 {name}_at; ld.param.u64 p, [{name}_start];")
        lines.append(f"mad.wide.u32 {name}_at, i, {array.itemsize}, p; ld.global.b{bits} {name}, [{name}_at];")
    lines += [instruction + ";", f"st.global.b{8 * out.itemsize} [d_at], d;"]
    parameters = ", ".join(f".param .u64 {name}_start" for name in operands)
    body = "\n".join(lines)
    program = Program(f"{HEADER.replace('sm_80', 'sm_100')}.visible .entry kernel({parameters}) {{\n{body}\n}}")
    launch(program, *operands.values(), threads=len(out), gpu="b200")
    return out
