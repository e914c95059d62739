"""A launch over tensors that exist only where a test has written them. The rest reads as NaN."""

import dataclasses
import functools

import numpy as np

from flashgen.emulator import Memory, Program, encode_tensor_map
from flashgen.kernels import Call, Strides
from tests.kernels.plain import TYPES
from tests.kernels.targets import build

OPERANDS = "q", "k", "v", "out"


@functools.lru_cache(maxsize=8)
def _program(variant):
    return Program(build(variant).ptx, variant.source)


def block_for_each_tile(variant):
    """The same kernel on so many SMs that even a persistent family gives each tile a block of its own."""
    return dataclasses.replace(variant, gpu=dataclasses.replace(variant.gpu, sms=2**31 - 1))


def only_launch(variant, problem, strides, **call):
    """`strides` are those of Q, K, V, the output and any mask."""
    named = dict(zip((*OPERANDS, "mask"), strides, strict=False))
    scalars = {scalar.name: scalar.default for scalar in problem.spec.scalars}
    (launch,) = variant.schedule(problem, Call(named, **{"scalars": scalars} | call)).launches
    return launch


class SparseLaunch:
    """`strides` serves all four tensors; without it they are contiguous (batch, seq, heads, dim).

    Any other buffer is null until it is put in `addresses`.
    """

    def __init__(self, variant, problem, strides=None, mask_strides=None, **call):
        self.variant, self.problem, self.memory = variant, problem, Memory(2**42)
        self.type = np.dtype(TYPES[problem.dtype])
        queries = problem.batch, problem.seqlen_q, problem.heads
        keys = problem.batch, problem.seqlen_k, problem.kv_heads
        self.strides, self.addresses = {}, {}
        for name, shape in zip(OPERANDS, (queries, keys, keys, queries), strict=True):
            row = shape[2] * variant.width
            self.strides[name] = strides or Strides(shape[1] * row, row, variant.width)
            spans = [
                (size - 1) * step * self.type.itemsize for size, step in zip(shape, self.strides[name], strict=True)
            ]
            start = self.memory.allocate(sum(map(abs, spans)) + variant.width * self.type.itemsize)
            self.addresses[name] = start - sum(span for span in spans if span < 0)
        self.addresses["lse"] = self.memory.allocate(4 * problem.batch * problem.heads * problem.seqlen_q)
        self.launch = only_launch(block_for_each_tile(variant), problem, [*self.strides.values(), mask_strides], **call)

    def write(self, name, values, corner=(0, 0, 0)):
        """Place a (batch, seq, heads, dim) array with its first row at `corner`."""
        for index in np.ndindex(values.shape[:3]):
            self.memory.write(self._address(name, corner, index), values[index])

    def fill(self, q, k, v):
        for name, values in zip("qkv", (q, k, v), strict=True):
            self.write(name, values)

    def run(self, blocks=None):
        launch, addresses = self.launch, [self.addresses.get(name, 0) for name in self.launch.buffers]
        maps = [
            encode_tensor_map(address=address, **tensor_map._asdict())
            for tensor_map, address in zip(launch.maps, addresses, strict=False)
        ]
        return _program(self.variant).run(
            launch.entry,
            grid=(launch.blocks, 1, 1),
            block=(launch.threads, 1, 1),
            shared_bytes=launch.shared_bytes,
            arguments=[*maps, launch.pack(*addresses[len(maps) :])],
            memory=self.memory,
            gpu=self.variant.gpu,
            blocks=blocks,
            registers=build(self.variant).registers,
        )

    def results(self, shape, corner=(0, 0, 0)):
        """O and the LSE for a (batch, seq, heads) box."""
        out = np.empty((*shape, self.problem.head_dim), self.type)
        for index in np.ndindex(shape):
            out[index] = self.memory.read(self._address("out", corner, index), out[index].nbytes).view(self.type)
        return out, self.lse(shape, corner)

    def lse(self, shape, corner=(0, 0, 0)):
        lse = np.empty((shape[0], shape[2], shape[1]), np.float32)
        for b, h in np.ndindex(lse.shape[:2]):
            row = ((corner[0] + b) * self.problem.heads + corner[2] + h) * self.problem.seqlen_q + corner[1]
            lse[b, h] = self.memory.read(self.addresses["lse"] + 4 * row, 4 * shape[1]).view(np.float32)
        return lse

    def _address(self, name, corner, index):
        offset = sum((a + b) * step for a, b, step in zip(corner, index, self.strides[name], strict=True))
        return self.addresses[name] + offset * self.type.itemsize
