"""Where a backward case's values lie in memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.backward.inputs import Given, gradient_shape
from flashgen.checking.inputs import Case, Inputs
from flashgen.checking.layout import CaseBuffers, Guarded
from flashgen.errors import KernelError
from flashgen.kernels import Variant

GradientRows = dict[str, list[NDArray[Any]]]  # by buffer name, (rows, heads, dim) for each sequence


class GradientBuffers(CaseBuffers):
    def __init__(self, variant: Variant, case: Case, inputs: Inputs, given: list[Given]) -> None:
        super().__init__(variant, case, inputs)
        problem = case.problem
        for name, like in ("dout", "out"), ("dq", "q"), ("dk", "k"), ("dv", "v"):
            self._tensor(name, *self.buffers[like].values.shape[:2])
        self._fill_rows("dout", [sequence.dout for sequence in given])
        self._fill_rows("out", [sequence.out for sequence in given])
        for name in ("lse", "dlse") if case.backward.dlse else ("lse",):
            self.buffers[name] = Guarded.blank(self.buffers["lse"].values.size, np.float32)
            for into, sequence in zip(self._by_sequence(self.buffers[name].values), given, strict=True):
                into[...] = getattr(sequence, name)
        for arg in problem.spec.summed_gradients:
            self.buffers[arg.gradient.name] = Guarded.blank(math.prod(arg.shape(vars(problem))), np.float32)
        for arg in problem.spec.added_gradients:
            self.buffers[arg.gradient.name] = Guarded.compact(gradient_shape(inputs, arg.name), np.float32)

    def gradients(self) -> GradientRows:
        """Returns the gradients, or raises KernelError if a row that belongs to no sequence is not zero."""
        problem, inputs = self._case.problem, self._inputs
        found: GradientRows = {}
        for name in self.outputs:
            values = self.buffers[name].take_values("output")
            if not problem.spec.args[name].is_operand:
                summed = any(name == arg.gradient.name for arg in problem.spec.summed_gradients)
                found[name] = [values.reshape((1, -1, 1) if summed else (-1, 1, *(1, *values.shape)[-1:]))]
                continue
            values = values[..., : problem.value_dim if name == "dv" else problem.head_dim]
            if not problem.varlen:
                found[name] = list(values)
                continue
            starts, sequences = (self._q_offsets, inputs.q) if name == "dq" else (self._k_offsets, inputs.k)
            places = [slice(start, start + len(rows)) for start, rows in zip(starts, sequences, strict=False)]
            found[name] = [values[0, place].copy() for place in places]
            for place in places:
                values[0, place] = 0
            if len(stray := np.flatnonzero(values[0].astype(np.float32).any(axis=(1, 2)))):
                raise KernelError(f"wrong result: packed row {stray[0]} of {name} is in no sequence, and is not zero")
        return found
