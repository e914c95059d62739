"""Lists a model's prefill and decode problems, or its backward ones, for one GPU of a tensor-parallel group."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.models.layers import Layer
from flashgen.models.model import Model
from flashgen.problem import MAX_BACKWARD_DIM, Problem
from flashgen.scalars import counted

# A measurement serves half and twice its length, so these steps leave no gap.
LENGTHS = (512, 2048, 8192, 32768)

_SHAPE = ("heads", "kv_heads", "head_dim", "value_dim", "softcap", "alibi", "sinks")
_FUNCTIONS = "score_mod", "mask_mod"  # like the shape, these are for the language model alone
_PREFILL = "block_mask", "dropout", "alibi_grad", "captured_grad"
# Transformers never makes a call with one of these.
_ENGINE = "varlen", "page_size", "kvcache", "kv_dtype", "out_dtype", "batch_invariant", "block_mask", *_FUNCTIONS
_IN_THE_MASK = {"causal": False, "window": None, "alibi": False}

Fields = dict[str, Any]


@dataclass(frozen=True)
class ModelWorkload:
    problems: dict[Problem, list[str]]  # each with the layers and phases that need it
    notes: list[str]
    reading: str = ""  # a sentence that says which way the model was read


def workload(
    model: Model,
    choices: Iterable[Mapping[str, Any]],
    *,
    has_bf16: bool,
    tensor_parallel: int = 1,
    decode_batches: Sequence[int] = (),
) -> ModelWorkload:
    """Returns the model's problems. Each of `choices` holds Problem fields that the user set, and gives one set.

    Decoding takes each of `decode_batches`, if there are any, in place of the chosen batch.
    """
    problems: dict[Problem, list[str]] = {}
    notes, decoded = list(model.notes), False
    for chosen in choices:
        if chosen.get("varlen") and chosen.get("kvcache"):
            raise ArgumentError("--kvcache leaves only decoding, and --varlen is for prefill: leave one out")
        if chosen.get("backward") and (chosen.get("kvcache") or chosen.get("page_size")):
            raise ArgumentError("a KV cache has no backward pass: leave out --backward, or --kvcache and --page-size")
        common: Fields = {"dtype": chosen.get("dtype") or _dtype(model, has_bf16, notes)}
        common |= {field: chosen[field] for field in ("out_dtype", "batch_invariant") if field in chosen}
        if "batch" not in chosen and not decode_batches:
            notes.append("the batch is 1: list the sizes that you serve, as in --batch 1,4 --decode-batch 1,8,64")
        for layer in _overridden(model.layers, chosen):
            for phase, fields in _phases(_divided(layer, tensor_parallel, notes), chosen, notes):
                decodes = phase.endswith("decode")
                decoded |= decodes
                for batch in decode_batches if decodes and decode_batches else [chosen.get("batch", 1)]:
                    uses = problems.setdefault(Problem(batch=batch, **common, **fields), [])
                    if (use := f"{layer.name} {phase}") not in uses:
                        uses.append(use)
    if decode_batches and not decoded:
        raise ArgumentError("--decode-batch is for decoding, and none of these problems decodes: use --batch")
    if not problems and chosen.get("backward"):
        raise ArgumentError(f"every layer's head dim is over {MAX_BACKWARD_DIM}, the most that has a backward pass")
    if not problems:
        raise ArgumentError("--kvcache leaves only decoding, and this model does not decode: leave it out")
    return ModelWorkload(problems, list(dict.fromkeys(notes)), model.reading)


def _dtype(model: Model, has_bf16: bool, notes: list[str]) -> str:
    dtype = model.dtype or "bf16"
    if dtype == "bf16" and not has_bf16:
        notes.append("this GPU has no bf16 tensor cores, so the dtype is fp16: --dtype changes that")
        return "fp16"
    if model.dtype is None:
        notes.append("the file names no dtype for attention, so it is bf16: --dtype changes that")
    if dtype == "fp32":
        notes.append("the file's dtype is fp32, which uses no tensor cores: give --dtype if you serve it in 16 bits")
    return dtype


def _overridden(layers: list[Layer], chosen: Mapping[str, Any]) -> Iterator[Layer]:
    """Applies the user's options to the language model. A window applies only to its sliding layers, if it has any."""
    sliding = any(layer.window for layer in layers if not layer.tower)
    for layer in layers:
        changes = {field: chosen[field] for field in _SHAPE if field in chosen}
        if "heads" in changes and layer.kv_heads == layer.heads:
            changes.setdefault("kv_heads", changes["heads"])
        if "head_dim" in changes and layer.value_dim == layer.head_dim:
            changes.setdefault("value_dim", changes["head_dim"])
        if "window" in chosen and (layer.window or not sliding):
            changes["window"] = chosen["window"]
        if "causal" in chosen and not layer.cross:
            changes["causal"] = changes["decodes"] = bool(chosen["causal"])
        yield layer if layer.tower else replace(layer, **changes)


def _divided(layer: Layer, ways: int, notes: list[str]) -> Layer:
    """Returns the layer with only the heads that one GPU holds."""
    if layer.heads % ways or (layer.kv_heads % ways and ways % layer.kv_heads):
        heads = counted(layer.heads, "head") if layer.heads % ways else f"{layer.kv_heads} KV heads"
        if not layer.tower:
            fits = (n for n in range(1, 129) if layer.heads % n == 0 and 0 in (layer.kv_heads % n, n % layer.kv_heads))
            raise ArgumentError(
                f"--tensor-parallel {ways} does not divide the model's {heads}: use one of {', '.join(map(str, fits))}"
            )
        notes.append(f"{ways} GPUs do not divide the {heads} of the {layer.name} layers, so each GPU runs them whole")
        return layer
    if layer.kv_heads < ways:
        notes.append(f"there are fewer KV heads ({layer.kv_heads}) than GPUs, so each GPU holds a copy of one")
    return replace(layer, heads=layer.heads // ways, kv_heads=max(layer.kv_heads // ways, 1))


def _phases(layer: Layer, chosen: Mapping[str, Any], notes: list[str]) -> Iterator[tuple[str, Fields]]:
    """Yields the phase and fields of a layer's problems: each prefill and then each decode, or each backward pass."""
    shape = {field: getattr(layer, field) for field in (*_SHAPE, "causal", "window")}
    shape |= {field: chosen[field] for field in _FUNCTIONS if field in chosen and not layer.tower}
    only_decode = bool(chosen.get("kvcache"))
    lengths = _lengths(layer, None if only_decode else chosen.get("seqlen_q"), chosen.get("seqlen_k"), notes)
    if layer.bias:
        notes.append("a learned bias needs a mask, so the layers that have one take neither kvcache nor varlen")
    for_engine = any(map(chosen.get, _ENGINE)) or chosen.get("dtype") == "fp8"
    masked = bool(layer.model_mask and chosen.get("mask", True) and not for_engine)
    if masked:
        notes.append("the masked problems are what Transformers calls for a padded batch: --mask none leaves them out")

    if chosen.get("backward"):
        notes.append("these are only the backward kernels: for the forward ones of training, use --no-kvcache instead")
        if max(layer.head_dim, layer.value_dim) > MAX_BACKWARD_DIM:
            notes.append(
                f"the {layer.name} layers are left out: a head dim over {MAX_BACKWARD_DIM} has no backward pass"
            )
            return
    for kind, fields in () if only_decode else _prefills(layer, shape, chosen, masked):
        for queries, keys in lengths:
            phase = kind + ("backward" if fields["backward"] else "prefill")
            yield phase, fields | {"seqlen_q": queries, "seqlen_k": keys}
    if layer.decodes and chosen.get("kvcache") is not False and not chosen.get("backward"):
        queries = chosen.get("seqlen_q", 1) if only_decode else 1
        for kind, fields in _decodes(layer, shape, chosen, masked, notes):
            for _, keys in lengths:
                if layer.window and fields.get("window") is None:  # the cache keeps only the window
                    keys = min(keys, layer.window[0] + 1) if layer.window[0] >= 0 else keys
                yield f"{kind}decode", fields | {"seqlen_q": queries, "seqlen_k": keys}


def _prefills(layer: Layer, shape: Fields, chosen: Mapping[str, Any], masked: bool) -> Iterator[tuple[str, Fields]]:
    varlen, backward = bool(chosen.get("varlen")) and not layer.bias, chosen.get("backward", False)
    paged = varlen and layer.decodes and chosen.get("page_size")
    prefill = shape | {
        "causal": layer.causal and (chosen.get("causal") or True),
        "mask": "bias" if layer.bias else chosen.get("mask"),
        "dense_mask": layer.bias or chosen.get("dense_mask", False),
        "bias_grad": chosen.get("bias_grad", layer.bias and backward),
        **{field: chosen[field] for field in _PREFILL if field in chosen and not layer.tower},
        "varlen": varlen,
        "backward": backward,
    }
    if not layer.latent:  # a latent cache holds no head's keys, so prefill reads them from a projection
        prefill |= {"page_size": paged or None, "kv_dtype": chosen.get("kv_dtype") if layer.decodes else None}
    yield "", prefill
    if paged and layer.latent:  # an engine attends to the cached context apart, and merges the two results
        yield "context ", prefill | {"causal": False}
    if masked and layer.model_mask == "edited":
        yield "masked ", prefill | _IN_THE_MASK | {"mask": "bias", "dense_mask": True, "alibi_grad": False}
    elif masked and not prefill["mask"]:
        yield "masked ", prefill | {"mask": "bool"} | ({"dense_mask": True} if layer.chunk else {})


def _decodes(
    layer: Layer, shape: Fields, chosen: Mapping[str, Any], masked: bool, notes: list[str]
) -> Iterator[tuple[str, Fields]]:
    decode = shape | ({"mask": "bias"} if layer.bias else {"kvcache": True, "page_size": chosen.get("page_size")})
    decode |= {"kv_dtype": chosen.get("kv_dtype"), "shared_kv": chosen.get("shared_kv", bool(layer.latent))}
    if layer.latent:
        decode |= {"kv_heads": 1, "head_dim": layer.latent[0], "value_dim": layer.latent[1]}
        notes.append("latent attention decodes in its absorbed form: one KV head, dims {}/{}".format(*layer.latent))
    yield "", decode
    if chosen.get("varlen") and decode.get("page_size"):  # vLLM decodes with the call that it prefills with
        yield "varlen ", decode | {"kvcache": False, "varlen": True}
    if masked and layer.latent and layer.model_mask == "padding":  # Transformers does not absorb the projections
        yield "expanded ", shape | {"kvcache": True}
    if masked:
        yield (
            "masked ",
            shape | _IN_THE_MASK | {"mask": "bias" if layer.bias or layer.model_mask == "edited" else "bool"},
        )


def _lengths(layer: Layer, queries: int | None, keys: int | None, notes: list[str]) -> list[tuple[int, int]]:
    """Returns the query and key lengths of each prefill. Decoding uses the same key lengths."""
    if given := queries or keys:
        pairs = [(given, keys or layer.source_tokens or given)]
        if layer.tower and layer.context and not layer.tokens:  # a pipeline's text encoder takes only a short prompt
            pairs = [(min(q, layer.context), min(k, layer.context)) for q, k in pairs]
    elif layer.tokens and (layer.source_tokens or not layer.cross):
        notes.append(f"the {layer.name} layers always see {counted(layer.tokens, 'token')}")
        pairs = [(layer.tokens, layer.source_tokens or layer.tokens)]
    else:
        lengths = list(dict.fromkeys(min(length, layer.context or length) for length in LENGTHS))
        wording = (
            "the lengths are {}: --seqlen changes them" if lengths[1:] else "the length is {}: --seqlen changes it"
        )
        notes.append(wording.format(", ".join(map(str, lengths))))
        pairs = [(layer.tokens or length, layer.source_tokens or length) for length in lengths]
    return [(min(q, layer.chunk or q), min(k, layer.chunk or k)) for q, k in pairs]
