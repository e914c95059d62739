"""The rules for each argument's shape and dtype."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flashgen.arithmetic import ceil_div
from flashgen.errors import ArgumentError
from flashgen.gpus import Gpu
from flashgen.kernels.call import FEWEST_SMS
from flashgen.kernels.copy import CHUNK, CONVERSIONS
from flashgen.problem import MAX_SIZE
from flashgen.runtime.arrays import TensorDesc
from flashgen.runtime.options import BLOCK_LISTS
from flashgen.runtime.overlap import overlaps_itself
from flashgen.runtime.request import SMALL_ARRAYS, spoken
from flashgen.scalars import counted, shown
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.dtypes import DTYPES, PRECISIONS, storage_of
from flashgen.spec.features import FEATURE_ARGS, FUNCTION_FIELDS
from flashgen.spec.functions import MAX_INDEX

Forms = Mapping[str, TensorDesc]
FP8 = DTYPES["fp8"].storage
DIVIDES = ", and the new rows are divided by it: pass the cache's descale"


def check_sm_margin(sm_margin: int, gpu: Gpu) -> None:
    most = max(gpu.sms - FEWEST_SMS, 0)
    if not 0 <= sm_margin <= most:
        raise ArgumentError(f"sm_margin is {shown(sm_margin)}, and {gpu.name} has {gpu.sms} SMs: pass 0 to {most}")


def check_dtype(name: str, forms: Forms, like: str = "q") -> None:
    dtype = forms[name].dtype
    if dtype not in PRECISIONS:
        raise ArgumentError(f"{name} has dtype {dtype}: convert it to one of {', '.join(PRECISIONS)}")
    if dtype != forms[like].dtype:
        raise ArgumentError(f"{like} is {forms[like].dtype} and {name} is {dtype}: convert them to one dtype")


def check_qkv_dtypes(forms: Forms, k: str, v: str) -> None:
    """Checks that Q, K and V have one dtype, except that K and V may be FP8 under a 16-bit Q."""
    check_dtype("q", forms)
    if not (forms[k].dtype == FP8 and forms["q"].itemsize == 2):
        check_dtype(k, forms)
    check_dtype(v, forms, k if forms[k].dtype == FP8 else "q")


def check_axes(name: str, forms: Forms, axes: tuple[str, ...]) -> None:
    if name not in forms:
        raise ArgumentError(f"{name} is None: pass an array")
    if len(forms[name].shape) != len(axes):
        needed = ("one axis", "two axes", "three axes", "four axes")[len(axes) - 1]
        raise ArgumentError(f"{name} has shape {tuple(forms[name].shape)}: it needs {needed}, ({', '.join(axes)})")


def check_rows_agree(forms: Forms, k: str, v: str) -> None:
    k_shape, v_shape = tuple(forms[k].shape), tuple(forms[v].shape)
    if k_shape[:-1] != v_shape[:-1]:
        raise ArgumentError(f"{k} has shape {k_shape} and {v} has {v_shape}: only the last axis may differ")


def check_shape(name: str, forms: Forms, meaning: str, *shapes: tuple[int, ...]) -> None:
    if name in forms and tuple(forms[name].shape) not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ArgumentError(f"{name} has shape {tuple(forms[name].shape)}: it must be {allowed}, {meaning}")


def check_broadcast(name: str, forms: Forms, axes: str, shape: tuple[int, ...]) -> None:
    own = tuple(forms[name].shape) if name in forms else ()
    if len(own) > len(shape) or any(size not in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False)):
        raise ArgumentError(
            f"{name} has shape {own}: it must broadcast to {axes}, which is {shape}; axes align from the last"
        )


def precision(dtype: str, asked: str | None, fp32_as: str) -> str:
    storage = PRECISIONS[dtype]
    if asked is None:
        return fp32_as if storage == "fp32" else storage
    if storage != ("fp32" if asked == "tf32" else asked):
        raise ArgumentError(
            f"precision is {shown(asked)} and the arrays are {dtype}: leave it out, or pass 'tf32' with float32 arrays"
        )
    return asked


def check_features(spec: AttentionSpec, sizes: Mapping[str, int], forms: Forms, options: Mapping[str, Any]) -> None:
    """Checks each feature's arrays against their declarations, and the dtype of every small array."""
    if spec.mask:
        biases = ["float32", forms["q"].dtype] if spec.dtype in ("fp16", "bf16") else ["float32"]
        if forms["mask"].dtype not in ("bool", *biases):
            raise ArgumentError(
                f"mask has dtype {forms['mask'].dtype}: "
                f"convert it to bool, where True keeps a key, or to {' or '.join(biases)} for a bias"
            )
    if spec.dropout:
        _check_seed(forms)
    if spec.block_mask:
        _check_block_mask(sizes, forms, options)
    for name, arg in FEATURE_ARGS.items():
        if (name not in forms and name not in options) or arg.sized or name == "seed":
            continue
        # Any other feature is turned on by its array.
        if not spec.takes(name):
            raise ArgumentError(f"{name} is for float8_e4m3fn arrays, and q is {forms['q'].dtype}: leave it out")
        shape = arg.shape(sizes)
        if arg.broadcasts:
            check_broadcast(name, forms, f"({', '.join(arg.dims)})", shape)
        else:
            check_shape(name, forms, arg.about, *((shape[1:], shape, (1, *shape[1:])) if arg.strides else [shape]))
    for name, form in forms.items():
        converted = None if name in BLOCK_LISTS else CONVERSIONS.get(form.dtype)
        if name in SMALL_ARRAYS and SMALL_ARRAYS[name] not in (form.dtype, converted):
            raise ArgumentError(f"{spoken(name)} has dtype {form.dtype}: convert it to {SMALL_ARRAYS[name]}")


def check_functions(sizes: Mapping[str, int], forms: Forms, options: Mapping[str, Any]) -> None:
    """Checks that the functions have all that they read, and that their indices stay in range."""
    for name in "total_q", "capacity":  # a stated longest length is no promise
        if sizes[name] > MAX_INDEX:
            raise ArgumentError(
                f"{name} is {sizes[name]}, and a function's indices stop at {MAX_INDEX}: split the call"
            )
    for name, kind in FUNCTION_FIELDS.items():
        if not (function := options.get(name)):
            continue
        found = {key: (len(form.shape), form.dtype) for key, form in forms.items()}
        arrays = all(found.get(one.name) == (one.ndim, storage_of(one.dtype)) for one in function.arrays)
        if function.kind != kind or not arrays or any(one.name not in options for one in function.scalars):
            raise ArgumentError(f"{name} is a graph without the values that it reads: pass the function as {name}=")


def _check_seed(forms: Forms) -> None:
    if "seed" not in forms:
        source = "the one that the forward call had" if "dout" in forms else "a new int for each step"
        raise ArgumentError(f"dropout needs a seed: pass seed=, {source}")
    if forms["seed"].size != 1:
        raise ArgumentError(f"seed has shape {tuple(forms['seed'].shape)}: pass an int, or an array of one int64")


def _check_block_mask(sizes: Mapping[str, int], forms: Forms, options: Mapping[str, Any]) -> None:
    lengths = sizes["seqlen_q"], sizes["seqlen_k"]
    made_for = options.get("block_seqlen_q", lengths[0]), options.get("block_seqlen_k", lengths[1])
    if made_for != lengths:
        raise ArgumentError(
            f"block_mask was made for {counted(made_for[0], 'query', 'queries')} and {counted(made_for[1], 'key')}, "
            f"and the call has {lengths[0]} and {lengths[1]}: make a block mask for these lengths"
        )
    block = options["block_size_q"], options["block_size_kv"]
    if not all(1 <= size <= MAX_SIZE for size in block):
        raise ArgumentError(f"block_mask.BLOCK_SIZE is {shown(block)}: each size must be from 1 to {MAX_SIZE}")
    batch, heads, rows = sizes["batch"], sizes["heads"], ceil_div(lengths[0], block[0])
    for counts, indices in BLOCK_LISTS[:2], BLOCK_LISTS[2:]:
        if (counts in forms) != (indices in forms):
            raise ArgumentError(f"block_mask has only one of {counts} and {indices}: give it both")
        if counts not in forms:
            continue
        shape, listed = tuple(forms[counts].shape), tuple(forms[indices].shape)
        if len(shape) != 3 or shape[0] not in (1, batch) or shape[1] not in (1, heads) or shape[2] != rows:
            raise ArgumentError(
                f"block_mask.{counts} has shape {shape}, and the call has a batch of {batch}, "
                f"{counted(heads, 'head')} and {counted(rows, 'block')} of queries: "
                "make a block mask for those, or with 1 for the batch or the heads"
            )
        if listed[:-1] != shape:
            raise ArgumentError(f"block_mask.{indices} has shape {listed}: it needs a list for each of {shape} counts")


def check_new_rows(forms: Forms, options: Mapping[str, Any], rows: tuple[int, ...], meaning: str, like: str) -> None:
    """Checks the `k` and `v` that go into a cache. They have the dtype of `like`, unless the cache is FP8."""
    for name in "kv":
        if name not in forms:
            raise ArgumentError(f"{name} is None: pass an array")
        check_dtype(name, forms, "k" if forms["k_cache"].dtype == FP8 else like)
        check_shape(name, forms, f"{meaning} for {name}_cache", (*rows, *forms[f"{name}_cache"].shape[2:]))
        if quantises(forms) and np.float32(options.get(f"{name}_descale", 1)) == 0:
            raise ArgumentError(f"{name}_descale is 0 in fp32{DIVIDES}")


def quantises(forms: Forms) -> bool:
    return "k" in forms and "k_cache" in forms and forms["k_cache"].dtype == FP8 != forms["k"].dtype


def check_rotary(forms: Forms, kv_at_one_address: bool) -> None:
    """Checks the rotary tables of a call over a KV cache, if it has any."""
    if not any(name.startswith("rotary_") for name in forms):
        return
    for name in ("rotary_cos", "rotary_sin", "k"):
        if name not in forms:
            raise ArgumentError(f"{name} is None: rotary embedding needs all of rotary_cos, rotary_sin, k and v")
    check_axes("rotary_cos", forms, ("positions", "rotary_dim / 2"))
    shape, (batch, _, _, head_dim) = tuple(forms["rotary_cos"].shape), forms["q"].shape
    if not 0 < shape[0] <= MAX_SIZE or shape[1] % CHUNK or not 0 < 2 * shape[1] <= head_dim:
        raise ArgumentError(
            f"rotary_cos has shape {shape}: it needs a row for each position, and half of rotary_dim as columns, "
            f"where that is a multiple of {2 * CHUNK} and at most the head dim, {head_dim}"
        )
    check_shape("rotary_sin", forms, "that of rotary_cos", shape)
    check_shape("rotary_seqlens", forms, "one position for each sequence, or one for all", (batch,), ())
    for name in ("rotary_cos", "rotary_sin"):
        check_dtype(name, forms, "rotary_cos")
    for name in ("q", "k", "rotary_cos"):
        if forms[name].dtype == FP8:
            raise ArgumentError(f"{name} is {FP8}, which rotary embedding would round twice: pass it unquantised")
    if kv_at_one_address and forms["k_cache"].size:
        raise ArgumentError("v_cache is part of k_cache, so rotating K would rotate V: rotate q and k before the call")


def output(forms: Forms, shape: tuple[int, ...], asked: str | None) -> TensorDesc:
    """Returns the description of `out`, whether the caller gave it or the call allocates it."""
    q, out = forms["q"], forms.get("out")
    dtypes = {name: DTYPES[name].storage for name in DTYPES[PRECISIONS[q.dtype]].outputs}
    allowed, dtypes = [*dtypes.values()], dtypes | {"fp32": "float32"}
    if asked is not None and asked not in dtypes:
        raise ArgumentError(f"out_dtype is {shown(asked)} and the arrays are {q.dtype}: use {' or '.join(dtypes)}")
    if asked is not None:
        allowed = [dtypes[asked]]
    if out and (tuple(out.shape) != shape or out.dtype not in allowed):
        unrounded = ', or the call needs out_dtype="fp32"' * (out.dtype == "float32" and out.dtype not in allowed)
        raise ArgumentError(
            f"out has shape {tuple(out.shape)} and dtype {out.dtype}: "
            f"it must be {shape} and {' or '.join(allowed)}{unrounded}"
        )
    return out or TensorDesc.compact(shape, allowed[0])


def check_saved(forms: Forms, out_shape: tuple[int, ...], lse_shape: tuple[int, ...]) -> None:
    """Checks the results of the forward call and their gradients, which a backward pass takes."""
    for name in ("dout", "out", "lse"):
        if name not in forms:
            raise ArgumentError(f"{name} is None: pass an array")
    for name in ("dout", "out"):
        check_dtype(name, forms)
        check_shape(name, forms, "that of the forward call's output", out_shape)
    for name in ("lse", "dlse"):
        check_shape(name, forms, "that of the forward call's LSE", lse_shape)
        if name in forms and forms[name].dtype != "float32":
            raise ArgumentError(f"{name} has dtype {forms[name].dtype}: it must be float32, as the forward call's is")


def gradients(spec: AttentionSpec, forms: Forms) -> dict[str, TensorDesc]:
    """Returns the descriptions of what a backward pass returns, in order."""
    return {name: TensorDesc.compact(forms[name[1:]].shape, storage_of(spec.args[name].dtype)) for name in spec.outputs}


def check_writable(name: str, form: TensorDesc) -> None:
    if not form.writable:
        remedy = "leave out= out" if name == "out" else "add the new rows yourself and leave k= and v= out"
        raise ArgumentError(f"{name} is read-only, as JAX arrays always are: pass a writable array, or {remedy}")
    if overlaps_itself(form):
        raise ArgumentError(f"{name} has elements that share memory, as a broadcast view does: pass a dense array")


def check_workspace(workspace: TensorDesc, on_host: bool) -> None:
    if on_host:
        raise ArgumentError("workspace= serves arrays that are on a GPU, and these are on the host: leave it out")
    if workspace.dtype != "uint8" or not workspace.is_compact or not workspace.writable:
        raise ArgumentError("workspace must be a writable, contiguous array of uint8: allocate one")
