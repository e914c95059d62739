"""Binds a call's arrays and options to the declared arguments. The result is its Problem, or a clear error."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from flashgen.arithmetic import maximum, minimum
from flashgen.errors import ArgumentError
from flashgen.launch import Schedule
from flashgen.problem import MAX_SIZE, AttentionSpec, Problem
from flashgen.runtime import validation
from flashgen.runtime.arrays import TensorDesc
from flashgen.runtime.options import AXES, OPTIONS, parse_factor
from flashgen.runtime.overlap import is_first_columns
from flashgen.scalars import counted, shown
from flashgen.spec import features

LAYOUT_AXES = {"bshd": ("batch", "seqlen", "heads", "head_dim"), "bhsd": ("batch", "heads", "seqlen", "head_dim")}
PACKED_AXES = "total", "heads", "head_dim"
PAGED_AXES = "pages", "page_size", "kv_heads", "head_dim"
# The array whose presence turns on each of these fields of a Problem.
_SWITCHES = {f.field: f.tensors[0].name for f in features.FEATURES.values() if f.tensors and not f.option}
_PROBLEM_OPTIONS = {*features.FUNCTION_FIELDS, "bias_grad", "alibi_grad"}  # other options that are fields of it

Sizes = dict[str, int]  # by the names in `TensorArg.dims`; the lengths of ragged sequences are upper bounds


class PublicFunction(NamedTuple):
    """One of the public functions that launch kernels."""

    name: str
    tensors: tuple[str, ...]  # its positional arguments
    qkv: tuple[str, str, str] = ("q", "k", "v")
    leader: str = "q"  # the array whose library and place the others must share
    # One that computes no attention has these. Its kernels are in the binary of the copies.
    bind: "Callable[..., BoundCall] | None" = None
    plan: "Callable[[BoundCall], Schedule] | None" = None


DENSE = PublicFunction("attention", ("q", "k", "v"))
VARLEN = PublicFunction("attention_varlen", ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"))
KVCACHE = PublicFunction("attention_with_kvcache", ("q", "k_cache", "v_cache"), ("q", "k_cache", "v_cache"))
BACKWARD = PublicFunction("attention_backward", ("dout", "q", "k", "v", "out", "lse"))
NO_ATTENTION = Problem(heads=1, seqlen_q=0, head_dim=1)  # it is empty, so no kernel is chosen for it


def function_for(problem: Problem) -> PublicFunction:
    return BACKWARD if problem.backward else VARLEN if problem.varlen else KVCACHE if problem.kvcache else DENSE


class BoundCall(NamedTuple):
    """All that is known of a call before its addresses and its values are."""

    function: PublicFunction
    problem: Problem
    sizes: Sizes
    options: Mapping[str, Any]  # `scale` is always there, and includes the descales of Q and K that are numbers
    forms: Mapping[str, TensorDesc]  # by argument, in the request's order; then the outputs that the call must allocate
    host_arrays: tuple[str, ...]  # those whose values the host holds
    axes: tuple[int, ...]  # of a tensor with four, in the order batch, row, head, column
    outputs: tuple[str, ...]  # the results, except the LSE of a forward pass
    allocated: tuple[str, ...]  # those of them that the caller did not give
    lse: TensorDesc | None  # the one that the call can return
    kv_at_one_address: bool = False

    @property
    def appends_or_merges(self) -> bool:
        return self.function.plan is not None or (self.function is KVCACHE and "k" in self.forms)

    @property
    def queries_advance(self) -> bool:
        """Whether rotary embedding gives each query a position of its own, as flash-attn does only in these cases."""
        return bool(self.problem.causal or self.problem.window)

    @property
    def written(self) -> tuple[str, ...]:
        """The arrays that the call fills or changes."""
        return (*self.outputs, *self.function.qkv[1:]) if self.sizes["appended"] else self.outputs


def bind_call(
    function: PublicFunction,
    given: Mapping[str, TensorDesc],
    options: Mapping[str, Any],
    host_arrays: Collection[str] = (),
    kv_at_one_address: bool = False,
    served: AttentionSpec | None = None,
) -> BoundCall:
    """Validates a call. `served` is the class of a kernel that is already chosen. It settles what the arrays leave
    open: whether float32 is tf32, and whether a V that is part of K is read as such."""
    options = {name: OPTIONS[name][1](value) for name, value in options.items()}
    if function.bind:
        return function.bind(given, options, host_arrays, kv_at_one_address)
    forms, layout = dict(given), options.get("layout", "bshd")
    varlen = function is VARLEN or (function is BACKWARD and _is_packed(forms, options))
    q_axes = PACKED_AXES if varlen else LAYOUT_AXES[layout]
    q, k, v = _tensors(function, forms, q_axes, PAGED_AXES if "block_table" in forms else q_axes)
    heads, kv_heads = (form.shape[1 if layout == "bhsd" else -2] for form in (q, k))
    sizes = {"heads": heads, "kv_heads": kv_heads, "total_q": 0, "capacity": 0, "pages": 0, "appended": 0}
    if varlen:
        sizes |= _packed(forms, options)
    elif function is KVCACHE:
        sizes |= _cached(forms, options, host_arrays)
        validation.check_rotary(forms, kv_at_one_address)
    else:
        sizes |= {"batch": q.shape[0], "seqlen_q": q.shape[AXES[layout][1]], "seqlen_k": k.shape[AXES[layout][1]]}

    fields: dict[str, Any] = {}
    for field, name in _SWITCHES.items():
        fields[field] = name in forms
    for name in features.OPTIONS:
        fields[name] = options.get(name)
    fields["mask"] = None if "mask" not in forms else "bool" if forms["mask"].dtype == "bool" else "bias"
    if "mask" in forms:  # either class reads any mask, so a kernel that is already chosen keeps its own
        fields["dense_mask"] = served.dense_mask if served else _differs_by_query(forms["mask"])
    for name in options.keys() & _PROBLEM_OPTIONS:
        fields[name] = options[name]
    out_shape = (*q.shape[:-1], v.shape[-1])
    if function is not BACKWARD:
        outputs = {"out": validation.output(forms, out_shape, options.get("out_dtype"))}
        fields["out_dtype"] = "fp32" if outputs["out"].dtype == "float32" else None
        fields["batch_invariant"] = options.get("batch_invariant", False)
        # Unless V is narrower, as in latent attention, sharing it is not worth a class of its own.
        worthwhile = served.shared_kv if served else v.shape[-1] < k.shape[-1]
        fields["shared_kv"] = worthwhile and kv_at_one_address and is_first_columns(v, k)
    fp32_as = "tf32" if served and served.dtype == "tf32" else "fp32"
    problem = Problem(
        batch=sizes["batch"],
        heads=heads,
        kv_heads=kv_heads,
        seqlen_q=sizes["seqlen_q"],
        seqlen_k=sizes["seqlen_k"],
        head_dim=q.shape[-1],
        value_dim=v.shape[-1],
        dtype=validation.precision(q.dtype, options.get("precision"), fp32_as),
        kv_dtype=None if k.dtype == q.dtype else k.dtype,
        causal=options.get("causal", False),
        window=options.get("window"),
        varlen=varlen,
        kvcache=function is KVCACHE,
        page_size=sizes.get("page_size"),
        backward=function is BACKWARD,
        **fields,
    )
    spec = problem.spec
    validation.check_features(spec, sizes, forms, options)
    if spec.functions:
        validation.check_functions(sizes, forms, options)
    scale = options.get("scale", problem.head_dim**-0.5) * options.get("q_descale", 1) * options.get("k_descale", 1)
    options["scale"] = parse_factor("scale times the descales", scale)
    if problem.backward:
        validation.check_saved(forms, out_shape, spec.args["lse"].shape(sizes))
        outputs = validation.gradients(spec, forms)
    allocated = tuple([name for name in outputs if name not in forms])
    forms |= {name: outputs[name] for name in allocated}
    lse = None if problem.backward else TensorDesc.compact(spec.args["lse"].shape(sizes), "float32")
    arrays = forms, tuple(host_arrays), AXES[layout], (*outputs,), allocated, lse, kv_at_one_address
    bound = BoundCall(function, problem, sizes, options, *arrays)
    for name in bound.written:
        if name not in allocated:
            validation.check_writable(name, forms[name])
    return bound


def _differs_by_query(mask: TensorDesc) -> bool:
    return len(mask.shape) > 1 and bool(mask.steps[-2] != 0)


def _is_packed(forms: Mapping[str, TensorDesc], options: Mapping[str, Any]) -> bool:
    """Returns whether a backward pass follows `attention_varlen`, which its offsets say."""
    if "cu_seqlens_q" not in forms:
        for name in ("cu_seqlens_k", "seqused_k", "max_seqlen_q", "max_seqlen_k"):
            if name in forms or name in options:
                raise ArgumentError(f"{name} describes a packed batch: pass cu_seqlens_q too, or leave {name}= out")
    elif options.get("layout", "bshd") != "bshd":
        raise ArgumentError(f"a packed batch is always ({', '.join(PACKED_AXES)}): leave layout= out")
    return "cu_seqlens_q" in forms


def _tensors(
    function: PublicFunction, forms: Mapping[str, TensorDesc], q_axes: tuple[str, ...], kv_axes: tuple[str, ...]
) -> tuple[TensorDesc, TensorDesc, TensorDesc]:
    names = _, k_name, v_name = function.qkv
    for name, axes in zip(names, (q_axes, kv_axes, kv_axes), strict=True):
        validation.check_axes(name, forms, axes)
    validation.check_qkv_dtypes(forms, k_name, v_name)
    q, k, v = (forms[name] for name in names)
    batched = kv_axes[0] == "batch"
    if q.shape[-1] != k.shape[-1] or (batched and q.shape[0] != k.shape[0]):
        raise ArgumentError(
            f"q has shape {tuple(q.shape)} and {k_name} has {tuple(k.shape)}: "
            f"they must agree in {'batch and ' * batched}head_dim, with {k_name} as ({', '.join(kv_axes)})"
        )
    validation.check_rows_agree(forms, k_name, v_name)
    return q, k, v


def _key_sizes(batch: int, keys: TensorDesc, table: TensorDesc | None) -> Sizes:
    """Returns the most keys that one sequence can have, and the sizes of any pages."""
    if table is None:
        return dict.fromkeys(("seqlen_k", "capacity"), min(keys.shape[-3], MAX_SIZE))
    if len(table.shape) != 2 or table.shape[0] != batch:
        raise ArgumentError(
            f"block_table has shape {tuple(table.shape)}: it needs {counted(batch, 'row')} of pages, one a sequence"
        )
    pages, page_size = keys.shape[:2]
    capacity = min(table.shape[1] * page_size, MAX_SIZE)
    return {"seqlen_k": capacity if pages else 0, "capacity": capacity, "pages": pages, "page_size": page_size}


def _packed(forms: Mapping[str, TensorDesc], options: Mapping[str, Any]) -> Sizes:
    offsets = forms.get("cu_seqlens_q")
    if offsets is None or len(offsets.shape) != 1 or not offsets.size:
        found = f"has shape {tuple(offsets.shape)}" if offsets else "is None"
        raise ArgumentError(f"cu_seqlens_q {found}: it needs one axis, with 0 and then the end of each sequence")
    if "cu_seqlens_k" not in forms and not ("block_table" in forms and "seqused_k" in forms):
        paged = "" if "dout" in forms else ", or for a paged cache pass block_table and seqused_k"
        raise ArgumentError(f"cu_seqlens_k is None: pass it{paged}")
    batch, total_q = offsets.size - 1, forms["q"].shape[0]
    validation.check_shape("cu_seqlens_k", forms, "that of cu_seqlens_q", (batch + 1,))
    validation.check_shape("seqused_k", forms, "one length for each sequence", (batch,))
    sizes = {"batch": batch, "total_q": total_q} | _key_sizes(batch, forms["k"], forms.get("block_table"))

    def bounded(name: str, bound: int) -> int:
        """Returns the stated maximum. It is never 0 unless the bound is, so a wrong one only costs time."""
        if options.get(name, 0) < 0:
            raise ArgumentError(f"{name} is {shown(options[name])}: pass the longest length, or leave it out")
        return minimum(maximum(options.get(name, bound), 1), bound)

    return sizes | {
        "seqlen_q": bounded("max_seqlen_q", total_q),
        "seqlen_k": bounded("max_seqlen_k", sizes["seqlen_k"]),
    }


def _cached(forms: dict[str, TensorDesc], options: Mapping[str, Any], host_arrays: Collection[str]) -> Sizes:
    """Returns the sizes of a call over a KV cache. In `forms`, it broadcasts a single length over the batch."""
    batch, seqlen_q = forms["q"].shape[:2]
    sizes = {"batch": batch, "seqlen_q": seqlen_q} | _key_sizes(batch, forms["k_cache"], forms.get("block_table"))
    validation.check_shape("cache_seqlens", forms, "one length for each sequence, or one for all", (batch,), ())
    if (lengths := forms.get("cache_seqlens")) and not lengths.shape:
        forms["cache_seqlens"] = lengths._replace(shape=(batch,), strides=(int("cache_seqlens" in host_arrays),))
    if "k" not in forms and "v" not in forms:
        return sizes

    for name in ("k", "v", "cache_seqlens"):
        if name not in forms:
            raise ArgumentError(f"{name} is None: to append rows, pass all of k, v and cache_seqlens")
    appended = forms["k"].shape[1] if len(forms["k"].shape) == 4 else 1
    validation.check_new_rows(forms, options, (batch, appended), "(batch, new rows, kv_heads, dim)", "q")
    if appended > sizes["capacity"]:
        raise ArgumentError(
            f"k has {counted(appended, 'row')} and the cache holds {sizes['capacity']}: use a larger cache"
        )
    return sizes | {"appended": appended}
