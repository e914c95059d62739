"""The public functions. An attention call goes straight to its dispatcher, unless PyTorch or JAX has a part in it.

torch.compile traces the attention functions, so they keep to the Python that Dynamo understands.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flashgen.cache import Cache
from flashgen.cache.problem_files import ListedProblem
from flashgen.devices import Device, default_device_name, open_device
from flashgen.errors import ArgumentError
from flashgen.forks import fork_guard
from flashgen.problem import Causal, Problem
from flashgen.runtime import edits, selection
from flashgen.runtime.arrays.libraries import JaxRequired, PyTorchRequired
from flashgen.runtime.bind import function_for
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.gradients import Gradients
from flashgen.runtime.kernel import Kernel, not_empty
from flashgen.runtime.merging import merge_arguments
from flashgen.runtime.preparing import prepare_function
from flashgen.runtime.problem_log import record
from flashgen.runtime.programmable import Unexpanded, expand
from flashgen.runtime.torch_internals import in_forward_ad, is_plain_eager, is_traced, outside_dynamo
from flashgen.runtime.warming import preload
from flashgen.scalars import shown

__all__ = [
    "append_kv",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_with_kvcache",
    "load",
    "merge_states",
    "prepare",
    "warmup",
]

_DEFAULT_LAYOUT = "bshd"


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
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    dropout: float | None = None,
    seed: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    precision: str | None = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    sm_margin: int | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Computes softmax(scale * Q K^T) V with the best kernel on hand. Returns the output, or (output, LSE).

    Args:
        q, k, v: NumPy, PyTorch, CuPy, JAX or DLPack arrays of float16, bfloat16, float32 or float8_e4m3fn. On a GPU
            they are used in place; on the host they are copied there and back. K and V may have fewer heads than Q,
            and V another head dim. They may be float8_e4m3fn under a 16-bit Q.
        layout: "bshd" for (batch, seqlen, heads, head_dim), or "bhsd".
        mask: broadcasts to (batch, heads, seqlen_q, seqlen_k). A bool keeps a key where it is True. A float32, or
            the inputs' own dtype, is added to the logit.
        causal: True aligns the mask bottom right, as flash-attn does; "top_left" aligns it as PyTorch does.
        scale: 1 / sqrt(head_dim) unless given.
        window: (left, right), how many keys a query sees on each side of its own; -1 or None is no limit.
        softcap: turns each scaled score s into softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). A logit loses its slope times the key's distance from the query.
        sinks: (heads,), one more logit in each row's softmax, with no value.
        score_mod: `(score, b, h, q_idx, kv_idx)` returns the logit of a scaled score, as in FlexAttention. It follows
            softcap and ALiBi, and precedes a bias. It may index the arrays that it captures, which autograd follows.
        mask_mod: `(b, h, q_idx, kv_idx)` returns whether to keep the key. Tiles that it hides are never loaded.
        block_mask: from `flashgen.block_mask`, or PyTorch's `BlockMask`. It brings its own `mask_mod`.
        dropout: the probability with which each weight is dropped after the softmax.
        seed: dropout's, as an int, an array of one int64 or a JAX key. PyTorch's generator draws it if it is left out.
        return_lse: also return each row's natural log-sum-exp, as float32 (batch, heads, seqlen_q).
        deterministic: makes the gradients that PyTorch or JAX takes of this call repeat bit for bit.
        precision: "tf32" lets float32 arrays use the tensor cores.
        q_descale, k_descale, v_descale: what FP8 arrays are multiplied by. Each is a number, or an array that
            broadcasts to (batch, kv_heads).
        out_dtype: "fp32" leaves the output unrounded. With an FP8 Q it may also be "bf16" (the default) or "fp16".
        batch_invariant: gives a sequence's result the same bits whatever else is in the batch.
        sm_margin: how many SMs a persistent kernel leaves free, say for communication. Other kernels ignore it.
        out: an array to write to. It may not overlap an input.
        workspace: uint8 scratch on the GPU, of `Kernel.workspace_bytes`. Otherwise the call allocates what it needs.
        stream: where to queue the work, after what the library's current stream holds. By default, that stream.
        device: where host arrays are computed: "cuda:N" or "emu:NAME". By default FLASHGEN_DEVICE, else "cuda:0".
    """
    args = {"q": q, "k": k, "v": v}
    if mask is not None:
        args["mask"] = mask
    if layout is not _DEFAULT_LAYOUT:
        args["layout"] = layout
    if deterministic is not False:
        args["deterministic"] = deterministic
    _add_shared_options(args, causal, scale, window, softcap, alibi_slopes, sinks, precision, workspace, stream, device)
    _add_forward_options(args, return_lse, q_descale, k_descale, v_descale, out_dtype, batch_invariant, sm_margin, out)
    if score_mod is not None or mask_mod is not None or block_mask is not None or dropout is not None:
        masks = {"mask_mod": mask_mod, "block_mask": block_mask}
        args = _with_programmable(args, {"score_mod": score_mod, **masks, "dropout": dropout, "seed": seed})
    return _call("attention", args)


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
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout: float | None = None,
    seed: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    precision: str | None = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    sm_margin: int | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Computes attention within each sequence of a packed batch. The LSE is (heads, total_q).

    Args:
        q, k, v: (total rows, heads, head_dim). With `block_table`, K and V are (pages, page_size, kv_heads, dim).
        cu_seqlens_q, cu_seqlens_k: batch + 1 offsets, from 0 to the end of the last sequence. With `block_table`
            and `seqused_k`, `cu_seqlens_k` may be left out.
        max_seqlen_q, max_seqlen_k: the longest sequence's lengths. They only steer the choice of kernel.
        block_table: (batch, pages for each sequence).
        seqused_k: how many keys each sequence has.
        score_mod, mask_mod: `b` is the sequence, and its query i has the index i + its keys - its queries.

    The other options are those of `attention`.
    """
    args = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_k": seqused_k}
    args |= {"block_table": block_table, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    if deterministic is not False:
        args["deterministic"] = deterministic
    _add_shared_options(args, causal, scale, window, softcap, alibi_slopes, sinks, precision, workspace, stream, device)
    _add_forward_options(args, return_lse, q_descale, k_descale, v_descale, out_dtype, batch_invariant, sm_margin, out)
    if score_mod is not None or mask_mod is not None or dropout is not None:
        args = _with_programmable(
            args, {"score_mod": score_mod, "mask_mod": mask_mod, "dropout": dropout, "seed": seed}
        )
    return _call("attention_varlen", args)


def attention_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    *,
    cache_seqlens: Any = None,
    block_table: Any = None,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: bool = True,
    rotary_seqlens: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    precision: str | None = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    sm_margin: int | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Computes the attention of a few new tokens over a KV cache, to which it can first append their rows.

    Args:
        q: (batch, seqlen_q, heads, head_dim).
        k_cache, v_cache: (batch, capacity, kv_heads, dim), or with `block_table` (pages, page_size, kv_heads, dim).
        cache_seqlens: the rows in use before the append: an int, or one for each sequence. By default, all of them.
            A negative length marks an idle slot, which appends nothing and returns zeros.
        block_table: (batch, pages for each sequence).
        k, v: (batch, new rows, kv_heads, dim), written into the cache in place. The caller advances the lengths.
            For an FP8 cache, wider rows are divided by the descales and quantised.
        rotary_cos, rotary_sin: (positions, rotary_dim / 2). They rotate the first rotary_dim columns of Q and of the
            new keys. Key i is at position cache_seqlens + i, and so is query i if the call is causal or has a window.
            Otherwise every query is at cache_seqlens.
        rotary_interleaved: pairs the columns 2i and 2i + 1. False pairs i and i + rotary_dim / 2.
        rotary_seqlens: the positions to count from in place of `cache_seqlens`.
        score_mod, mask_mod: `b` is the sequence, and its query i has the index i + its keys - its queries.

    The other options are those of `attention`.
    """
    args = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": cache_seqlens, "block_table": block_table}
    if k is not None or v is not None:
        args["k"], args["v"] = k, v
    if rotary_cos is not None or rotary_sin is not None or rotary_seqlens is not None:
        args["rotary_cos"], args["rotary_sin"] = rotary_cos, rotary_sin
        args["rotary_interleaved"], args["rotary_seqlens"] = rotary_interleaved, rotary_seqlens
    _add_shared_options(args, causal, scale, window, softcap, alibi_slopes, sinks, precision, workspace, stream, device)
    _add_forward_options(args, return_lse, q_descale, k_descale, v_descale, out_dtype, batch_invariant, sm_margin, out)
    if score_mod is not None or mask_mod is not None:
        args = _with_programmable(args, {"score_mod": score_mod, "mask_mod": mask_mod})
    return _call("attention_with_kvcache", args)


def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    slots: Any,
    *,
    k_descale: Any = None,
    v_descale: Any = None,
    stream: Any = None,
    device: Any = None,
) -> None:
    """Writes rows of K and V into a cache, in place.

    Args:
        k_cache, v_cache: (pages, page_size, kv_heads, dim), with any strides.
        k, v: (tokens, kv_heads, dim). For an FP8 cache, wider rows are divided by the descales and quantised.
        slots: (tokens,), where each row goes: page * page_size + the row in that page. -1 skips the row.
        k_descale, v_descale: of an FP8 cache. Each is a number, or an array that broadcasts to (1, kv_heads).

    `stream` and `device` are those of `attention`.
    """
    args = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots}
    args |= {"k_descale": k_descale, "v_descale": v_descale, "stream": stream, "device": device}
    _call("append_kv", args, "k_cache")


def merge_states(
    outs: Sequence[Any], lses: Sequence[Any], *, layout: str = "bshd", stream: Any = None, device: Any = None
) -> tuple[Any, Any]:
    """Returns the output and the LSE of attention over all the keys, given those over disjoint parts of them.

    Args:
        outs, lses: lists of what the calls returned with `return_lse=True`, dense or packed. The result has the
            dtype of `outs`. Where an LSE is infinite that part saw no key, and its output is ignored.

    The options are those of `attention`.
    """
    args = merge_arguments(outs, lses) | {"layout": layout, "stream": stream, "device": device}
    merged: tuple[Any, Any] = _call("merge_states", args, "outs[0]")
    return merged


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
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    dropout: float | None = None,
    seed: Any = None,
    bias_grad: bool = False,
    alibi_grad: bool = False,
    captured_grad: bool = False,
    precision: str | None = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Gradients:
    """Returns the gradients of Q, K, V and the sinks for a call of `attention` or of `attention_varlen`.

    Args:
        dout: the gradient of that call's output.
        q, k, v, out, lse: its inputs, and what it returned with `return_lse=True`.
        deterministic: sums dQ in a fixed order, so that every gradient repeats bit for bit. Where one cannot, as for
            a bias that broadcasts, the call is refused.
        dlse: the gradient of its LSE, if that was used.
        bias_grad, alibi_grad, captured_grad: also return the gradient of a float `mask` as `dbias`, that of the slopes
            as `dalibi_slopes`, and those of the arrays that `score_mod` reads as `captured`.

    Give the other options the values that they had in that call. With dropout, `seed` is required.
    """
    args = {"dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse, "dlse": dlse, "mask": mask}
    args |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_k": seqused_k}
    args |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    if layout is not _DEFAULT_LAYOUT:
        args["layout"] = layout
    if deterministic is not False:
        args["deterministic"] = deterministic
    _add_shared_options(args, causal, scale, window, softcap, alibi_slopes, sinks, precision, workspace, stream, device)
    if bias_grad is not False or alibi_grad is not False:
        args["bias_grad"], args["alibi_grad"] = bias_grad, alibi_grad
    has_functions = score_mod is not None or mask_mod is not None or captured_grad is not False
    if has_functions or block_mask is not None or dropout is not None:
        functions = {"score_mod": score_mod, "mask_mod": mask_mod, "captured_grad": captured_grad}
        args = _with_programmable(args, {**functions, "block_mask": block_mask, "dropout": dropout, "seed": seed})
    gradients: Gradients = _call("attention_backward", args)
    return gradients


@fork_guard()
def prepare(function: Callable[..., Any], /, *args: Any, **options: Any) -> Callable[..., Any]:
    """Does the checks and the planning of `function(*args, **options)`, and loads its kernel. It computes nothing.

    Returns a callable that makes that call on other arrays of the same shapes, strides, dtypes and device, and refuses
    any others. Pass it the arrays as they were passed here. One that was given by keyword is used again if it is left
    out. The options are fixed, except `stream`. Gradients, autocast and torch.compile work as they do for `function`.
    Each call sees the present values of what `score_mod` and `mask_mod` capture, and may be given other functions or
    another `block_mask`. A captured tensor that you replace may stay in memory until the next call that uses the
    original functions.

    Args:
        function: `attention`, `attention_varlen`, `attention_with_kvcache`, `attention_backward`, `append_kv` or
            `merge_states`.
    """
    if not any(function is globals()[name] for name in DISPATCHERS):
        raise ArgumentError(f"function is {shown(function)}: pass flashgen's own {' or '.join(DISPATCHERS)}")
    return prepare_function(function, args, options)


@fork_guard()
def load(
    problem: Problem,
    *,
    device: Any = None,
    config: Mapping[str, Any] | None = None,
    source: str | os.PathLike[str] | None = None,
    reference: Callable[..., Any] | None = None,
    cache: Cache | str | os.PathLike[str] | None = None,
) -> Kernel:
    """Returns the best kernel on hand for the problem, the one that `config` pins, or the edited `.cu` file at
    `source`. It never starts a search.

    Args:
        reference: what an edit that is no longer softmax attention is checked against. `reference(scores, v)` returns
            one head's output in float64. The scores are (queries, keys), scaled, and -inf where they are hidden.
    """
    if not isinstance(problem, Problem):
        raise ArgumentError(f"problem is a {type(problem).__name__}: pass a flashgen.Problem")
    if reference is not None and source is None:
        raise ArgumentError("reference= is what an edited kernel is checked against: pass source= too")
    opened, store = _open(device, cache)
    wanted = not_empty(problem), opened, store, config
    choice = selection.choose(*wanted) if source is None else edits.choose_edit(source, *wanted, reference)
    if not store.strict:  # a strict process that is given this cache may append or stage a view, and cannot compile
        selection.copy_binary(opened, store)
    path = None if source is None else str(Path(source).absolute())
    record(ListedProblem(not_empty(problem), config and selection.parse_pins(config), path))
    return Kernel(problem, choice, opened, store, inspect.signature(globals()[function_for(problem).name]).parameters)


@fork_guard()
def warmup(
    problems: Problem | Iterable[Problem], *, device: Any = None, cache: Cache | str | os.PathLike[str] | None = None
) -> None:
    """Loads and checks every kernel that calls of these classes can pick, at these sizes or smaller ones.

    After it no such call compiles, starts a process, loads a module or opens a file, until this process tunes again.
    The calls use what was found in `cache`, even if their own cache is another.
    """
    listed = list(problems) if isinstance(problems, Iterable) else [problems]
    for problem in listed:
        if not isinstance(problem, Problem):
            raise ArgumentError(f"a problem is a {type(problem).__name__}: pass a flashgen.Problem, or a list of them")
    preload(listed, *_open(device, cache))
    for problem in listed:
        record(ListedProblem(not_empty(problem)))
    if "torch.library" in sys.modules:  # otherwise the first call under autocast or autograd would import the ops
        _import_calls("torch")


def _open(device: Any, cache: Cache | str | os.PathLike[str] | None) -> tuple[Device, Cache]:
    opened = open_device(default_device_name() if device is None else device)
    return opened, cache if isinstance(cache, Cache) else Cache(cache)


# These two add the options that do not have their defaults. Each test is written out, because a loop over the
# options adds about 8% to the instructions of a warm call.
def _add_shared_options(
    args: dict[str, Any],
    causal: Any,
    scale: Any,
    window: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    precision: Any,
    workspace: Any,
    stream: Any,
    device: Any,
) -> None:
    if causal is not False:
        args["causal"] = causal
    if scale is not None:
        args["scale"] = scale
    if window is not None:
        args["window"] = window
    if softcap is not None:
        args["softcap"] = softcap
    if alibi_slopes is not None:
        args["alibi_slopes"] = alibi_slopes
    if sinks is not None:
        args["sinks"] = sinks
    if precision is not None:
        args["precision"] = precision
    if workspace is not None:
        args["workspace"] = workspace
    if stream is not None:
        args["stream"] = stream
    if device is not None:
        args["device"] = device


def _add_forward_options(
    args: dict[str, Any],
    return_lse: Any,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    out_dtype: Any,
    batch_invariant: Any,
    sm_margin: Any,
    out: Any,
) -> None:
    if return_lse is not False:
        args["return_lse"] = return_lse
    if q_descale is not None:
        args["q_descale"] = q_descale
    if k_descale is not None:
        args["k_descale"] = k_descale
    if v_descale is not None:
        args["v_descale"] = v_descale
    if out_dtype is not None:
        args["out_dtype"] = out_dtype
    if batch_invariant is not False:
        args["batch_invariant"] = batch_invariant
    if sm_margin is not None:
        args["sm_margin"] = sm_margin
    if out is not None:
        args["out"] = out


def _with_programmable(args: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Adds functions, a block mask and dropout. Autograd and the ops must see the tensors that these stand for."""
    torch: Any = sys.modules.get("torch")
    if not isinstance(args["q"], getattr(torch, "Tensor", ())):
        return Unexpanded(args | given)
    if not torch.compiler.is_dynamo_compiling():
        return outside_dynamo(expand)(args | given)  # type: ignore[no-any-return]
    from flashgen.integrations.torch.calls import expand_for_dynamo

    return expand_for_dynamo(args | given)


def _call(name: str, args: dict[str, Any], leader: str = "q") -> Any:
    """Runs the function of that name. An argument that is None counts as left out."""
    torch: Any = sys.modules.get("torch")
    if not isinstance(args[leader], getattr(torch, "Tensor", ())):
        try:
            return DISPATCHERS[name].call(args)
        except JaxRequired:  # no array has been changed
            pass
        return _import_calls("jax").call_with_jax(name, args)
    if is_plain_eager(torch):
        if not (args[leader].requires_grad and torch.is_grad_enabled()):
            try:
                return DISPATCHERS[name].call(args)
            except PyTorchRequired:  # nothing has run yet
                pass
        return _import_calls("torch").call_eagerly(name, args, False)

    if not torch.compiler.is_dynamo_compiling():
        calls = _import_calls("torch")
        if not (is_traced(torch) or in_forward_ad(torch)):
            return calls.call_eagerly(name, args, True)  # under autocast
    from flashgen.integrations.torch.calls import call_with_pytorch

    return call_with_pytorch(name, args)


@functools.cache
@fork_guard()
def _import_calls(library: str) -> Any:
    return importlib.import_module(f"flashgen.integrations.{library}.calls")
