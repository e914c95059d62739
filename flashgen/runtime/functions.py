"""The public calls. Each only names its arguments: the dispatcher sorts them by those names."""

from typing import Any

from flashgen.problem import Causal
from flashgen.runtime.dispatch import BestKernel, Gradients
from flashgen.runtime.signature import BACKWARD, DENSE, KVCACHE, VARLEN

DISPATCHERS = {function.name: BestKernel(function) for function in (DENSE, VARLEN, KVCACHE, BACKWARD)}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    layout: str = "bshd",
    mask: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    precision: str | None = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    out_dtype: Any = None,
    sm_margin: int | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """softmax(scale * Q K^T) V, with the best kernel on hand. Returns the output, or (output, LSE).

    Args:
        q, k, v: NumPy, PyTorch, CuPy, JAX or DLPack arrays of float16, bfloat16, float32 or float8_e4m3fn. On a GPU
            they are used in place; on the host they are copied there and back. K and V may have fewer heads than Q,
            and V another head dim.
        layout: "bshd" for (batch, seqlen, heads, head_dim), or "bhsd".
        mask: broadcasts to (batch, heads, seqlen_q, seqlen_k). A bool keeps a key where it is True. A float32, or
            the inputs' own dtype, is added to the logit.
        causal: True aligns the mask bottom right, as flash-attn does; "top_left" aligns it as PyTorch does.
        scale: 1 / sqrt(head_dim) unless given.
        window: (left, right), how many keys a query sees on each side of its own; -1 or None is no limit.
        softcap: turns each scaled score s into softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). A logit loses its slope times the key's distance from the query.
        sinks: (heads,), one more logit in each row's softmax, with no value.
        return_lse: also return each row's natural log-sum-exp, as float32 (batch, heads, seqlen_q).
        deterministic: makes the gradients that PyTorch's autograd takes of this call repeat bit for bit.
        precision: "tf32" lets float32 arrays use the tensor cores.
        q_descale, k_descale, v_descale: what FP8 arrays are multiplied by. Each is a number, or an array that
            broadcasts to (batch, kv_heads).
        out_dtype: of the output for FP8 arrays: "bf16" (the default) or "fp16".
        sm_margin: how many SMs a persistent kernel leaves free, say for communication. Other kernels ignore it.
        out: an array to write to. It may not overlap an input.
        workspace: uint8 scratch on the GPU, of `Kernel.workspace_bytes`. Otherwise the call allocates what it needs.
        stream: where to queue the work, after what the library's current stream holds. By default, that stream.
        device: where host arrays are computed: "cuda:N" or "emu:NAME". By default FLASHGEN_DEVICE, else "cuda:0".
    """
    return DISPATCHERS[DENSE.name].call(locals())


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    block_table: Any = None,
    seqused_k: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    precision: str | None = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    out_dtype: Any = None,
    sm_margin: int | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Attention within each sequence of a packed batch. The LSE is (heads, total_q).

    Args:
        q, k, v: (total rows, heads, head_dim). With `block_table`, K and V are (pages, page_size, kv_heads, dim).
        cu_seqlens_q, cu_seqlens_k: batch + 1 offsets, from 0 to the end of the last sequence. With `block_table`
            and `seqused_k`, `cu_seqlens_k` may be left out.
        max_seqlen_q, max_seqlen_k: the longest sequence's lengths. They only steer the choice of kernel.
        block_table: (batch, pages for each sequence).
        seqused_k: how many keys each sequence has.

    The other options are those of `attention`.
    """
    return DISPATCHERS[VARLEN.name].call(locals())


def attention_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    *,
    cache_seqlens: Any = None,
    block_table: Any = None,
    k: Any = None,
    v: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    precision: str | None = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    out_dtype: Any = None,
    sm_margin: int | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Attention of a few new tokens over a KV cache, to which it can first append their rows.

    Args:
        q: (batch, seqlen_q, heads, head_dim).
        k_cache, v_cache: (batch, capacity, kv_heads, dim), or with `block_table` (pages, page_size, kv_heads, dim).
        cache_seqlens: the rows in use before the append: an int, or one for each sequence. By default, all of them.
            A negative length marks an idle slot, which appends nothing and returns zeros.
        block_table: (batch, pages for each sequence).
        k, v: (batch, new rows, kv_heads, dim), written into the cache in place. The caller advances the lengths.

    The other options are those of `attention`.
    """
    return DISPATCHERS[KVCACHE.name].call(locals())


def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    deterministic: bool = False,
    dlse: Any = None,
    layout: str = "bshd",
    mask: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_k: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    precision: str | None = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Gradients:
    """The gradients of Q, K, V and the sinks for a call of `attention`, or with offsets of `attention_varlen`.

    Args:
        dout: the gradient of that call's output.
        q, k, v, out, lse: its inputs, and what it returned with `return_lse=True`.
        deterministic: sums dQ in a fixed order, so that it repeats bit for bit as the other gradients always do.
        dlse: the gradient of its LSE, if that was used.

    Give the other options the values that they had in that call.
    """
    gradients: Gradients = DISPATCHERS[BACKWARD.name].call(locals())
    return gradients
