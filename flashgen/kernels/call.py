"""What a launch must know of a call beyond its Problem: the arrays' strides, and a few numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flashgen.arithmetic import minimum
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.args import Strides as Strides
from flashgen.spec.args import TableStride
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.features import OPTIONS

FEWEST_SMS = 2  # an `sm_margin` must leave room for one cluster


@dataclass(slots=True)
class Call:
    """A Schedule's buffers are the arrays of `AttentionSpec.args`, under the same names.

    The rows of Q and K have the variant's `width`, and those of V and the output its `value_width`. A backward pass
    writes every row of dQ, dK and dV, even at the unused end of a packed tensor. Kernels clamp offsets and lengths to
    the buffers, and read a page that does not exist as zeros. Over pages, only the differences of `cu_seqlens_k` count.
    """

    strides: Mapping[str, Any]  # by array, each of the type that its TensorArg names; those left out are 0
    scale: float | None = None  # times any descales of Q and K that are plain numbers
    sm_margin: int = 0  # the SMs that a persistent kernel leaves free
    deterministic: bool = False  # whether the blocks of a backward pass add to dQ in a fixed order
    scalars: Mapping[str, Any] = field(default_factory=dict)  # every ScalarArg of the class that is no option
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of the sized arrays, whose strides are tuples

    total_q: int = 0  # the rows of a packed Q
    capacity: int = 0  # the rows of a packed K, or of one sequence's cache, or that a row of the block table can name
    appended: int = 0  # the rows that an earlier launch has written to the cache after `seqused_k`
    pages: int = 0


def kernel_strides(spec: AttentionSpec, strides: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Returns `Call.strides`, given the stride of each axis of each array. An array may lack its outer axes."""
    found: dict[str, Any] = {}
    for name, arg in spec.args.items():
        if (steps := strides.get(name)) is None:
            continue
        if arg.strides is Strides and len(steps) == 4:  # the usual case is the quickest
            found[name] = Strides(steps[0], steps[1], steps[2])
        elif arg.sized:
            found[name] = (*[0] * len(arg.dims), *steps)[len(steps) :]
        elif arg.strides:
            steps = steps[:-1] if arg.strides in (Strides, TableStride) else steps
            found[name] = arg.strides(*(0, 0, 0, 0, *steps)[-len(arg.strides._fields) :])
    return found


def common_values(spec: AttentionSpec, problem: Problem, call: Call) -> dict[str, Any]:
    """Returns the values of the fields of a parameter struct that depend on no kernel."""
    values: dict[str, Any] = {
        "heads": problem.heads,
        "group": problem.heads // problem.kv_heads,
        "seqlen_q": problem.seqlen_q,
        "seqlen_k": problem.seqlen_k,
        "diagonal": problem.diagonal,
    }
    for name, arg in spec.args.items():
        if arg.sized:
            absent = (0,) * len(arg.dims)
            values |= {f"{name}_stride{axis}": step for axis, step in enumerate(call.strides.get(name, absent))}
            if not arg.written:  # a gradient has its input's sizes
                shape = call.shapes.get(name, absent) if arg.optional or not arg.dims else call.shapes[name]
                values.update(zip(arg.dims, shape, strict=True))
        elif arg.strides:
            values[f"{name}_stride"] = call.strides.get(name) or arg.strides()
    for scalar in spec.scalars:
        name = scalar.name
        if name not in OPTIONS and name not in call.scalars:
            raise KeyError(f"Call.scalars lacks {name}, which {spec} needs: derive it wherever a Call is made")
        values[name] = getattr(problem, name) if name in OPTIONS else call.scalars[name]
        if scalar.inverse:
            values[f"inverse_{name}"] = 1 / values[name]
    if spec.window:
        values["window_left"], values["window_right"] = problem.reach
    if spec.page_size:
        values["block_table_stride"] = values["block_table_stride"].batch
    if spec.ragged:
        values |= {"total_q": call.total_q, "appended": call.appended, "pages": call.pages}
        values |= {
            "batch": problem.batch,
            "capacity": minimum(call.capacity, MAX_SIZE),
            "top_left": problem.causal == "top_left",
        }
    return values
