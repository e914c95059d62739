"""The arguments and the launches of `merge_states`."""

from collections.abc import Collection, Mapping
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.kernels.copy import NamedView, View
from flashgen.kernels.merge import plan_merge
from flashgen.launch import Schedule
from flashgen.runtime import validation
from flashgen.runtime.arrays import TensorDesc
from flashgen.runtime.bind import LAYOUT_AXES, NO_ATTENTION, PACKED_AXES, BoundCall, PublicFunction
from flashgen.runtime.options import AXES
from flashgen.runtime.views import named_view, view_of
from flashgen.scalars import counted


def merge_arguments(outs: Any, lses: Any) -> dict[str, Any]:
    """Returns each array under a name of its own, such as "outs[0]". torch.compile traces this."""
    arguments: dict[str, Any] = {"return_lse": True}
    for name, arrays in ("outs", outs), ("lses", lses):
        if not isinstance(arrays, (list, tuple)):
            raise ArgumentError(f"{name} is a {type(arrays).__name__}: pass a list, with one array for each result")
        for index, array in enumerate(arrays):
            if array is None:
                raise ArgumentError(f"{name}[{index}] is None: pass an array")
            arguments[f"{name}[{index}]"] = array
    if not outs or len(outs) != len(lses):
        raise ArgumentError(f"outs has {counted(len(outs), 'array')} and lses has {len(lses)}: pass one or more pairs")
    return arguments


def _bind(forms: Mapping[str, TensorDesc], options: dict[str, Any], *_: Collection[str] | bool) -> BoundCall:
    first, layout = forms["outs[0]"], options.get("layout", "bshd")
    shape, states = tuple(first.shape), len(forms) // 2
    if len(shape) != 3:
        validation.check_axes("outs[0]", forms, LAYOUT_AXES[layout])
    elif layout != "bshd":
        raise ArgumentError(f"a packed batch is always ({', '.join(PACKED_AXES)}): leave layout= out")
    if first.dtype == validation.FP8:
        raise ArgumentError(f"outs[0] has dtype {first.dtype}: pass the outputs as the calls returned them")
    lse_shape = shape[:-1] if layout == "bhsd" else (*shape[:-3], shape[-2], shape[-3])
    for out, lse in _names(states):
        validation.check_dtype(out, forms, "outs[0]")
        validation.check_shape(out, forms, "that of outs[0]", shape)
        validation.check_shape(lse, forms, f"that of the LSE of an output in the layout {layout}", lse_shape)
        if forms[lse].dtype != "float32":
            raise ArgumentError(f"{lse} has dtype {forms[lse].dtype}: it must be float32, as the calls return it")
    given = options, {**forms, "out": TensorDesc.compact(shape, first.dtype)}, (), AXES[layout]
    results = ("out",), ("out",), TensorDesc.compact(lse_shape, "float32")
    return BoundCall(MERGE_STATES, NO_ATTENTION, {"appended": 0, "states": states}, *given, *results)


def _names(states: int) -> list[tuple[str, str]]:
    return [(f"outs[{index}]", f"lses[{index}]") for index in range(states)]


def _plan(bound: BoundCall) -> Schedule:
    """The kernel treats the first three axes alike, so they stay in the order that the result has in memory."""
    assert bound.lse
    forms = {**bound.forms, "lse": bound.lse}
    order = (1, 2, 3, 0) if bound.axes == AXES["bhsd"] else (1, 3, 2, 0)

    def lse_view(name: str) -> NamedView:
        view = view_of(f"the LSE {name}", forms[name], AXES["bshd"])
        return NamedView(name, View(*(tuple([sizes[axis] for axis in order]) for sizes in view)), "float32")

    names = *_names(bound.sizes["states"]), ("out", "lse")
    *states, merged = [(named_view(out, forms[out]), lse_view(lse)) for out, lse in names]
    return plan_merge(states, merged) if bound.lse.size else Schedule((), {})


MERGE_STATES = PublicFunction("merge_states", ("outs", "lses"), ("", "", ""), "outs[0]", _bind, _plan)
