"""The peers that come with PyTorch."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from flashgen.bench.peers import scores
from flashgen.bench.peers.base import (
    Attend,
    KvSource,
    Peer,
    Small,
    Unsupported,
    dense,
    effective_window,
    is_causal,
    offsets,
    reject_features,
    renamed,
    require_bottom_right,
    version,
)
from flashgen.problem import Problem
from flashgen.runtime.options import BLOCK_LISTS
from flashgen.runtime.torch_internals import disable_donated_buffers

_FLASH_PAGE = 256  # PyTorch's flash kernel needs a page size that is a multiple of this


def _heads_first(attend: Attend) -> Attend:
    """Wraps `attend` to take transposed views, which have the strides that a model's projections produce."""
    return lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _grouping(problem: Problem) -> dict[str, Any]:
    return {"enable_gqa": True} if problem.spec.group > 1 else {}


def _window_as_slice(problem: Problem) -> tuple[Problem, slice]:
    """Returns the problem and a slice of its keys. A single query's window becomes that slice, and needs no mask."""
    sliced = problem.window and problem.seqlen_q == 1 and not (problem.alibi or problem.mask or problem.varlen)
    if not sliced or problem.backward:  # the gradient of a slice would be copied into a full-size tensor
        return problem, slice(None)
    left, right = problem.reach
    first, end = max(problem.diagonal - left, 0), min(problem.diagonal + right + 1, problem.seqlen_k)
    return replace(problem, seqlen_k=end - first, window=None, causal=False), slice(first, end)


class Sdpa(Peer):
    """Calls one backend of `scaled_dot_product_attention`, with the others switched off."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def load(self) -> str:
        import torch.nn.attention

        getattr(torch.nn.attention.SDPBackend, self._backend)
        cudnn = f", cuDNN {torch.backends.cudnn.version()}" if self._backend == "CUDNN_ATTENTION" else ""
        return f"torch {torch.__version__}{cudnn}"

    def keys(self, problem: Problem) -> KvSource:
        return KvSource.UNPAGED if problem.kvcache and problem.page_size else KvSource.SHARED

    def prepare(self, problem: Problem, small: Small, device: Any) -> Attend:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        reject_features(problem, "softcap", "sinks", "fp8", "varlen")
        problem, seen = _window_as_slice(dense(problem))
        options = _grouping(problem)
        shifted = is_causal(problem) and problem.diagonal  # `is_causal` aligns top left
        # For cuDNN, `causal_lower_right` would build a dense mask in every call.
        if problem.window or problem.alibi or problem.mask or (shifted and self._backend == "CUDNN_ATTENTION"):
            options["attn_mask"] = _additive_mask(problem, small, device)
        elif shifted:
            from torch.nn.attention.bias import causal_lower_right

            options["attn_mask"] = causal_lower_right(problem.seqlen_q, problem.seqlen_k)
        else:
            options["is_causal"] = is_causal(problem)

        def attend(q: Any, k: Any, v: Any) -> Any:
            with sdpa_kernel(getattr(SDPBackend, self._backend)):
                return scaled_dot_product_attention(q, k[:, :, seen], v[:, :, seen], **options)

        return _heads_first(attend)


def _additive_mask(problem: Problem, small: Small, device: Any) -> Any:
    """Returns the additive mask in Q's dtype, broadcast along the axes on which it is constant.

    SDPA would convert a boolean mask again in every call.
    """
    import torch

    sizes = problem.batch, problem.heads, problem.seqlen_q, problem.seqlen_k
    indices = [
        torch.arange(size, dtype=torch.int32, device=device).view([-1 if other == axis else 1 for other in range(4)])
        for axis, size in enumerate(sizes)
    ]
    mask = torch.zeros(1, 1, 1, problem.seqlen_k, device=device)
    for add_term in scores.score_mods(problem, small):
        mask = add_term(mask, *indices)
    mask = mask.to({"fp16": torch.float16, "bf16": torch.bfloat16}.get(problem.dtype, torch.float32))
    for rule in scores.mask_rules(problem, small):
        mask = torch.where(rule(*indices), mask, -torch.inf)
    return mask


def _varlen_keywords() -> Collection[str]:
    """Returns `varlen_attn`'s keywords. PyTorch 2.11 has none for lengths or pages, and does GQA without one."""
    from torch.nn.attention.varlen import varlen_attn

    return inspect.signature(varlen_attn).parameters.keys()


class TorchFlash(Sdpa):
    """Calls PyTorch's flash backend. It takes no mask, so windows, varlen and pages go through `varlen_attn`."""

    def keys(self, problem: Problem) -> KvSource:
        return KvSource.UNPAGED if problem.page_size and not self._takes_pages(problem) else KvSource.SHARED

    def _takes_pages(self, problem: Problem) -> bool:
        size = problem.page_size
        return size is not None and size % _FLASH_PAGE == 0 and "block_table" in _varlen_keywords()

    def prepare(self, problem: Problem, small: Small, device: Any) -> Attend:
        reject_features(problem, "softcap", "sinks", "fp8", "alibi", "mask", "value_dim")
        paged = self._takes_pages(problem)
        if not (paged or problem.varlen or _window_as_slice(problem)[0].window):
            return super().prepare(problem, small, device)
        from torch.nn.attention.varlen import varlen_attn

        require_bottom_right(problem)
        (q_offsets, k_offsets), bounds = offsets(problem, small, device), (problem.seqlen_q, problem.seqlen_k)
        options: dict[str, Any] = {"window_size": effective_window(problem)}
        if "enable_gqa" in _varlen_keywords():
            options |= _grouping(problem)
        if paged:
            options |= renamed(small, seqused_k="seqused_k", block_table="block_table")

        def attend(q: Any, k: Any, v: Any) -> Any:
            keys = (k, v) if paged else (k.flatten(0, -3), v.flatten(0, -3))
            out: Any = varlen_attn(q.flatten(0, -3), *keys, q_offsets, k_offsets, *bounds, **options)
            return out.view(*q.shape[:-1], -1)

        return attend


def _block_mask(problem: Problem, small: Small, device: Any) -> Any:
    """Returns FlexAttention's block mask, or None. If the problem has block lists, it holds those very lists."""
    from torch.nn.attention import flex_attention as flex

    rules, packed = scores.mask_rules(problem, small), problem.batch if problem.varlen else 1
    lengths, function = (packed * problem.seqlen_q, packed * problem.seqlen_k), problem.mask_mod
    if problem.block_mask:
        if len(rules) > bool(function):
            raise Unsupported("its full blocks would skip the other masks")
        lists, size = [small[name] for name in BLOCK_LISTS], (small["block_size_q"], small["block_size_kv"])
        return flex.BlockMask.from_kv_blocks(*lists, size, rules[0] if rules else None, lengths)
    batch = problem.batch if problem.mask or (function and function.reads("b")) else None
    heads = problem.heads if function and function.reads("h") else None
    return flex.create_block_mask(flex.and_masks(*rules), batch, heads, *lengths, device=device) if rules else None


class Flex(Peer):
    def load(self) -> str:
        import torch.nn.attention.flex_attention

        return f"torch {torch.__version__}, triton {version('triton')}"

    def keys(self, problem: Problem) -> KvSource:
        """Uses a contiguous copy of the pages only where SDPA cannot run, because each problem costs a compilation."""
        wanted = problem.kvcache and problem.page_size and (problem.sinks or problem.softcap)
        return KvSource.UNPAGED if wanted else KvSource.SHARED

    def prepare(self, problem: Problem, small: Small, device: Any) -> Attend:
        import torch
        from torch.nn.attention import flex_attention as flex

        if problem.spec.functions and problem.spec.ragged:
            raise Unsupported("this benchmark gives it functions only in a dense batch")
        if not problem.page_size or self.keys(problem) is KvSource.UNPAGED:
            problem = dense(problem)
        reject_features(problem, "fp8", "page_size", takes_functions=True)
        options, mods = _grouping(problem), scores.score_mods(problem, small)

        def modified(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
            for mod in mods:
                score = mod(score, batch, head, query, key)
            return score

        if mods:
            options["score_mod"] = modified
        options["block_mask"] = _block_mask(problem, small, device)
        sinks = small["sinks"][..., None] if problem.sinks else None

        def attend(q: Any, k: Any, v: Any) -> Any:
            if sinks is None:
                return flex.flex_attention(q, k, v, **options)
            # A sink only adds to each row's softmax denominator, so it is applied afterwards from the LSE.
            out, aux = flex.flex_attention(q, k, v, return_aux=flex.AuxRequest(lse=True), **options)
            return (out * torch.sigmoid(aux.lse - sinks)[..., None]).to(out.dtype)

        torch.compiler.reset()  # PyTorch stops compiling a function after a few shapes
        disable_donated_buffers()
        batched = _heads_first(torch.compile(attend, dynamic=False, fullgraph=True))
        return (lambda q, k, v: batched(q[None], k[None], v[None]).squeeze(0)) if problem.varlen else batched
