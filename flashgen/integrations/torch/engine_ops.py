"""The custom ops of `append_kv` and `merge_states`, and the latter's backward formula."""

from typing import Any

import torch

from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.merging import merge_arguments

APPEND_NAMES = "k_cache", "v_cache", "k", "v", "slots", "k_descale", "v_descale", "device"


def _append(*values: Any) -> None:
    DISPATCHERS["append_kv"].call(dict(zip(APPEND_NAMES, values, strict=False)))


append_kv_op = torch.library.custom_op(
    "flashgen::append_kv",
    _append,
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, Tensor? k_descale=None, "
    "Tensor? v_descale=None, str? device=None) -> ()",
)


def _merge(outs: Any, lses: Any, layout: str | None = None, device: str | None = None) -> Any:
    return DISPATCHERS["merge_states"].call(merge_arguments(outs, lses) | {"layout": layout, "device": device})


def _empty_state(outs: Any, lses: Any, *_: Any) -> tuple[Any, Any]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


def _save_states(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    outs, lses, ctx.layout, _ = inputs
    ctx.save_for_backward(*outs, *lses)


def _merge_gradients(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
    """The weights are a softmax of the LSEs, so its derivative gives theirs. It is computed in fp32."""

    def swapped(rows: Any) -> Any:  # between the LSE's order of axes and the output's
        return rows if ctx.layout == "bhsd" else rows.transpose(-1, -2)

    saved = ctx.saved_tensors
    outs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])
    empty = lses.isinf()
    weights = lses.masked_fill(empty, torch.finfo(torch.float32).min).softmax(0).masked_fill(empty, 0)
    dout = dout.float()
    dweights = torch.stack([swapped((dout * out).sum(-1)) for out in outs]).masked_fill(empty, 0)
    dlses = weights * (dweights - (weights * dweights).sum(0) + dlse)
    douts = [(swapped(weight).unsqueeze(-1) * dout).to(outs[0].dtype) for weight in weights.unbind()]
    return (douts, list(dlses.unbind()), None, None)[: len(ctx.needs_input_grad)]


merge_states_op = torch.library.custom_op(
    "flashgen::merge_states",
    _merge,
    mutates_args=(),
    schema="(Tensor[] outs, Tensor[] lses, str? layout=None, str? device=None) -> (Tensor, Tensor)",
)
merge_states_op.register_fake(_empty_state)
merge_states_op.register_autograd(_merge_gradients, setup_context=_save_states)
