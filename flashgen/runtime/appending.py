"""Writing new rows into a KV cache: all of `append_kv`, and the first launch of `attention_with_kvcache`."""

from collections.abc import Collection, Mapping
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.kernels.append import APPEND_TENSORS, plan_append
from flashgen.kernels.copy import NamedView, View
from flashgen.launch import Launch, Schedule
from flashgen.runtime import validation
from flashgen.runtime.arrays import TensorDesc
from flashgen.runtime.bind import NO_ATTENTION, PAGED_AXES, BoundCall, PublicFunction
from flashgen.runtime.options import AXES
from flashgen.runtime.views import named_view

_MAX_SLOTS = 2**31 - 1
_DESCALES = "k_descale", "v_descale"


def _bind(
    forms: Mapping[str, TensorDesc], options: dict[str, Any], host_arrays: Collection[str], kv_at_one_address: bool
) -> BoundCall:
    for name in "k_cache", "v_cache":
        validation.check_axes(name, forms, PAGED_AXES)
        validation.check_dtype(name, forms, "k_cache")
    validation.check_rows_agree(forms, "k_cache", "v_cache")
    validation.check_axes("slots", forms, ("tokens",))
    (tokens,), (pages, page_size, heads, _) = forms["slots"].shape, forms["k_cache"].shape
    validation.check_new_rows(forms, options, (tokens,), "one row for each slot", "k_cache")
    if pages * page_size > _MAX_SLOTS:
        raise ArgumentError(f"k_cache has {pages * page_size} slots: use a cache of at most {_MAX_SLOTS}")
    if forms["slots"].dtype not in ("int32", "int64"):
        raise ArgumentError(f"slots has dtype {forms['slots'].dtype}: convert it to int32 or int64")
    for name in _DESCALES:
        if (name in forms or name in options) and forms["k_cache"].dtype != validation.FP8:
            raise ArgumentError(
                f"{name} is for a float8_e4m3fn cache, and this is {forms['k_cache'].dtype}: leave it out"
            )
        validation.check_broadcast(name, forms, "(1, kv_heads)", (1, heads))
        if name in forms and forms[name].dtype != "float32":
            raise ArgumentError(f"{name} has dtype {forms[name].dtype}: convert it to float32")
    for name in "k_cache", "v_cache":
        validation.check_writable(name, forms[name])
    sizes = {"appended": tokens, "capacity": pages * page_size}
    given = options, forms, tuple(host_arrays), AXES["bshd"]
    return BoundCall(APPEND_KV, NO_ATTENTION, sizes, *given, (), (), None, kv_at_one_address)


def _plan(bound: BoundCall) -> Schedule:
    roles = dict(zip(("k_cache", "v_cache", "k", "v"), APPEND_TENSORS, strict=True))
    arrays = {roles.get(name, name): named_view(name, form) for name, form in bound.forms.items()}
    return Schedule(tuple(_launches(bound, arrays)), {})


APPEND_KV = PublicFunction(
    "append_kv", ("k_cache", "v_cache", "k", "v", "slots"), ("", "k_cache", "v_cache"), "k_cache", _bind, _plan
)


def plan_append_before_attention(
    bound: BoundCall, given: Mapping[str, NamedView], staged: Mapping[str, View]
) -> list[Launch]:
    """Returns any launch that appends and rotates. `given` holds the caller's own Q, cache and new rows, and `staged`
    every array as the attention kernel will read it."""
    arrays = {name: given[name] for name in APPEND_TENSORS}
    for name in ("seqused_k", "block_table", *_DESCALES):
        if name in staged:
            arrays[name] = NamedView(name, staged[name], "float32" if name in _DESCALES else "int32")
    arrays |= {name: named_view(name, form) for name, form in bound.forms.items() if name.startswith("rotary_")}
    if "rotary_cos" in arrays and not bound.problem.empty:
        arrays |= {"q": given["q"], "rotated_q": NamedView("q", staged["q"], given["q"].dtype)}
    return _launches(bound, arrays)


def _launches(bound: BoundCall, arrays: dict[str, NamedView]) -> list[Launch]:
    factors = [bound.options.get(name, 1.0) for name in _DESCALES]
    if bound.kv_at_one_address:  # one cache holds both, although a host array's copies on the device are apart
        factors[1] = factors[0]
        arrays.pop("v_descale", None)
        if "k_descale" in arrays:
            arrays["v_descale"] = arrays["k_descale"]
    interleaved = bound.options.get("rotary_interleaved", True)
    launch = plan_append(arrays, bound.sizes["capacity"], factors, interleaved, bound.queries_advance)
    return [launch] if launch.blocks else []
