"""The benchmark suites. Each maps its problems to the model or the case that they come from, or to "" for none."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from flashgen.bench import functions
from flashgen.bench.mixed import Mix, Sequences, bounds, parts
from flashgen.errors import ArgumentError
from flashgen.gpus import GIB, Gpu
from flashgen.problem import Problem

TOKENS, HIDDEN_SIZE = 16384, 2048
LENGTHS = 512, 1024, 2048, 4096, 8192, 16384
MIDDLE_LENGTH = 4096
HEAD_DIMS, ODD_HEAD_DIMS = (64, 128, 256), (72, 80, 96, 160)
VIDEO_LENGTHS = 32768, 75600, 102400  # the second is 81 frames of 720p in Wan 2.1, and no multiple of a tile
VIDEO_HEADS = {72: 16, 128: 12}  # by head dim
FLEX_LENGTHS = 16384, 4096
PROMPT_TOKENS = 512
MEMORY_SHARE = 0.4  # for Q, K, V, O and any gradients; the peers' outputs, masks and workspaces need the rest

# Each model has its query heads, KV heads and head dim, and the other fields that all its layers share.
_LAYERS: dict[str, tuple[int, int, int, dict[str, Any]]] = {
    "Llama 3 8B": (32, 8, 128, {}),
    "Llama 3.1 70B": (64, 8, 128, {}),
    "Qwen2.5 7B": (28, 4, 128, {}),
    "Mistral 7B": (32, 8, 128, {"window": (4095, 0)}),
    "Gemma 2 9B": (16, 8, 256, {"softcap": 50.0}),
    "Gemma 3 12B": (16, 8, 256, {}),
    "Gemma 3 27B": (32, 16, 128, {}),
    "Phi-3 mini": (32, 32, 96, {"window": (2047, 0)}),
    "gpt-oss 20B": (64, 8, 64, {"sinks": True}),
    "DeepSeek V3": (128, 128, 192, {"value_dim": 128}),
    "DeepSeek V3 latent": (128, 1, 576, {"value_dim": 512, "shared_kv": True}),
    "ModernBERT": (12, 12, 64, {"causal": False}),
}
# Each is one step of a server: a chunk of a long prompt, beside long and short decodes. No two have the same bounds.
MIXES: tuple[Mix, ...] = (
    (Sequences(1, 2048, 8192), Sequences(4, 1, 32768), Sequences(59, 1, 1024)),
    (Sequences(24, 1, 512), Sequences(1, 1, 131072), Sequences(1, 256, 4096), Sequences(6, 4, 8192)),
)


class Suite(NamedTuple):
    problems: dict[Problem, str]
    left_out: dict[Problem, str]  # the reason why this GPU cannot run each problem
    mixes: Mapping[Problem, Mix] = {}  # the lengths of each mixed batch


def standard_problem(gpu: Gpu, head_dim: int, causal: bool, length: int = MIDDLE_LENGTH) -> Problem:
    batch, heads = TOKENS // length, HIDDEN_SIZE // head_dim
    return Problem(batch=batch, heads=heads, seqlen_q=length, head_dim=head_dim, dtype=gpu.half_dtype, causal=causal)


def _standard(gpu: Gpu) -> dict[Problem, str]:
    """Returns the shapes that the FlashAttention papers report, and some that libraries handle less well."""
    masks = False, True
    problems = [
        *(standard_problem(gpu, dim, causal, length) for dim in HEAD_DIMS for causal in masks for length in LENGTHS),
        *(standard_problem(gpu, dim, causal) for dim in ODD_HEAD_DIMS for causal in masks),
        Problem(batch=16, heads=12, seqlen_q=64, head_dim=64, dtype="fp32"),
    ]
    return dict.fromkeys(problems, "")


def _layer(gpu: Gpu, model: str, **fields: Any) -> tuple[Problem, str]:
    heads, kv_heads, head_dim, features = _LAYERS[model]
    usual: dict[str, Any] = {"heads": heads, "dtype": gpu.half_dtype, "causal": True}
    return Problem(kv_heads=kv_heads, head_dim=head_dim, **usual | features | fields), model


def _decode(gpu: Gpu) -> dict[Problem, str]:
    """Returns the decoding problems, with long contexts first in case the run is cut short.

    Most use pages of 256, the smallest that flash-attn 2 supports.
    """

    def step(model: str, batch: int, context: int, **fields: Any) -> tuple[Problem, str]:
        return _layer(gpu, model, **{"seqlen_q": 1} | fields, batch=batch, seqlen_k=context, kvcache=True)

    steps = [
        *(step("Llama 3 8B", 8, 32768, page_size=page_size) for page_size in (None, 16, 256)),
        step("Llama 3 8B", 1, 131072),
        step("Llama 3.1 70B", 32, 32768, page_size=256),
        step("DeepSeek V3 latent", 16, 32768, page_size=64, heads=16),  # one GPU's heads under 8-way tensor parallelism
        step("DeepSeek V3 latent", 64, 4096, page_size=64),
        *(step("Llama 3 8B", 64, 1024, page_size=page_size) for page_size in (None, 16)),
        step("Llama 3 8B", 1, 1024),
        step("Llama 3 8B", 16, 8192, page_size=256, seqlen_q=4),
        step("Qwen2.5 7B", 32, 8192, page_size=256),
        step("Phi-3 mini", 32, 4096),
        step("gpt-oss 20B", 32, 8192, page_size=16),
    ]
    return dict(steps)


def _serving(gpu: Gpu) -> dict[Problem, str]:
    """Returns the calls that an engine makes, with those that have a target first. Each twin follows its baseline."""

    def packed(batch: int, queries: int, keys: int, **fields: Any) -> tuple[Problem, str]:
        fields = {"varlen": True, "page_size": 16} | fields
        return _layer(gpu, "Llama 3 8B", batch=batch, seqlen_q=queries, seqlen_k=keys, **fields)

    def mixed(mix: Mix, **fields: Any) -> tuple[Problem, str]:
        return packed(*bounds(mix).values(), **fields)

    calls = [
        *(packed(2, 8192, 8192, page_size=page_size) for page_size in (None, 16, 256, 1)),
        packed(2, 8192, 8192, dtype="fp8"),
        _layer(gpu, "DeepSeek V3 latent", batch=128, seqlen_q=2, seqlen_k=4096, kvcache=True, page_size=64),
        packed(8, 1, 32768),
        packed(8, 1, 32768, kv_dtype="fp8"),
        packed(8, 1, 32768, dtype="fp8"),
        mixed(MIXES[0]),
        mixed(MIXES[0], kv_dtype="fp8"),
        mixed(MIXES[1], page_size=256),
        *(_layer(gpu, "Gemma 3 12B", batch=2, seqlen_q=8192, dtype=dtype) for dtype in (gpu.half_dtype, "fp8")),
        packed(1, 1, 32768),
        packed(2, 8192, 8192, kv_dtype="fp8"),
        _layer(gpu, "Llama 3 8B", batch=8, seqlen_q=4, seqlen_k=8192),
    ]
    return dict(calls)


def _models(gpu: Gpu) -> dict[Problem, str]:
    """Returns the models' prefill problems. A masked or FP8 one follows its baseline, so both see a similar clock."""

    def prefill(model: str, length: int = 8192, **fields: Any) -> tuple[Problem, str]:
        return _layer(gpu, model, batch=TOKENS // length, seqlen_q=length, **fields)

    layers = [
        prefill("Llama 3 8B"),
        prefill("Llama 3 8B", dtype="fp8"),
        prefill("Llama 3 8B", mask="bool"),
        prefill("Gemma 3 27B", window=(1023, 0)),
        prefill("ModernBERT", 2048),
        prefill("ModernBERT", 2048, mask="bool"),
        prefill("ModernBERT", 2048, window=(64, 64)),
        prefill("Mistral 7B", 16384),
        prefill("Gemma 2 9B", window=(4095, 0)),
        prefill("gpt-oss 20B", window=(127, 0)),
        prefill("gpt-oss 20B"),
        prefill("DeepSeek V3", 4096),
        prefill("Qwen2.5 7B", 16384),
        prefill("Qwen2.5 7B", 16384, dtype="fp8"),
        prefill("Llama 3 8B", 2048, varlen=True),
    ]
    return dict(layers)


def _video(gpu: Gpu) -> dict[Problem, str]:
    """Returns a diffusion transformer's self-attention and cross-attention problems, cheapest first."""
    problems = (
        Problem(heads=heads, seqlen_q=length, seqlen_k=keys, head_dim=dim, dtype=gpu.half_dtype, backward=backward)
        for length in VIDEO_LENGTHS
        for dim, heads in VIDEO_HEADS.items()
        for keys in (length, PROMPT_TOKENS)
        for backward in (False, True)
    )
    return dict.fromkeys(problems, "")


def _flex(gpu: Gpu) -> dict[Problem, str]:
    """Returns both passes of each case of `functions`. As with FlexAttention, the block mask is built beforehand."""
    plain = (standard_problem(gpu, 128, False, length) for length in FLEX_LENGTHS)
    return {
        replace(problem, **mods, block_mask=True, backward=backward): name
        for problem in plain
        for name, mods in functions.cases(problem.heads, problem.seqlen_q).items()
        for backward in (False, True)
    }


_SUITES = {suite.__name__.lstrip("_"): suite for suite in (_standard, _decode, _serving, _models, _video, _flex)}


def skip_reason(problem: Problem, gpu: Gpu, mix: Mix = ()) -> str | None:
    if problem.dtype == "fp8" and gpu.capability < 89:
        return f"{gpu.target} has no FP8 tensor cores"
    if (nbytes := sum(part.nbytes for part in parts(problem, mix))) > MEMORY_SHARE * gpu.memory_bytes:
        return f"its {nbytes / GIB:.1f} GiB leave too little of the GPU's {gpu.memory_bytes / GIB:.0f}"
    return None


def _backward(problems: dict[Problem, str]) -> dict[Problem, str]:
    """Returns the backward problem of each problem that has one."""
    found = {}
    for problem, model in problems.items():
        with contextlib.suppress(ArgumentError):
            found[replace(problem, backward=True)] = model
    return found


def suite_for(
    name: str, gpu: Gpu, admits: Callable[[Problem], bool] = lambda problem: True, backward: bool = False
) -> Suite:
    every = _backward(_SUITES[name](gpu)) if backward else _SUITES[name](gpu)
    problems = {problem: model for problem, model in every.items() if admits(problem)}
    mixes = {problem: mix for problem in problems for mix in MIXES if bounds(mix).items() <= vars(problem).items()}
    left_out = {problem: why for problem in problems if (why := skip_reason(problem, gpu, mixes.get(problem, ())))}
    return Suite({problem: model for problem, model in problems.items() if problem not in left_out}, left_out, mixes)
