"""The options that every command shares."""

import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from flashgen.cache import Cache
from flashgen.cli import parsing
from flashgen.cli.functions import find_function
from flashgen.cli.output import note
from flashgen.devices import device_name, gpu_count, open_device
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS, Gpu
from flashgen.problem import MAX_HEAD_DIM, MAX_VALUE_DIM, Problem, parse_dtype, parse_window
from flashgen.spec.capture import Function, parse_function
from flashgen.spec.features import FUNCTION_FIELDS, OPTIONS

MAX_PROBLEMS = 1000
FALLBACK_DEVICE = "emu:h100"
PROBLEM_SECTION = "Problem options"

DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help=f"cuda, cuda:N, or emu:NAME for {', '.join(GPUS)}.",
        show_default=f"FLASHGEN_DEVICE, else cuda:0, else {FALLBACK_DEVICE}",
    ),
]
CacheOption = Annotated[
    Path | None,
    typer.Option("--cache", metavar="DIR", help="The cache folder.", show_default="FLASHGEN_CACHE, else your own"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KNOB=VALUE", help="Pin a knob, such as block_m=64. Repeatable.")
]


def machine_device(name: str | None) -> str:
    """Returns the device that the user named, else this machine's GPU, else the emulator."""
    return device_name(name or os.environ.get("FLASHGEN_DEVICE") or ("cuda:0" if gpu_count() else FALLBACK_DEVICE))


def chosen_device(name: str | None) -> str:
    """Returns the same device, and tells the user if that is the emulator and they did not ask for it."""
    chosen = machine_device(name)
    if chosen == FALLBACK_DEVICE and not (name or os.environ.get("FLASHGEN_DEVICE")):
        note(f"No GPU found (`flashgen doctor` says why): using {FALLBACK_DEVICE}.")
        note("Kernels run on the CPU emulator, and times are estimated.")
    return chosen


def gpu_of(device: str | None) -> Gpu:
    """Returns the GPU model of `machine_device(device)`, without opening an emulated one."""
    name = machine_device(device)
    return GPUS[name.removeprefix("emu:")] if name.startswith("emu:") else open_device(name).gpu


def _problem_option(help_text: str, metavar: str = "N", default: str = "") -> Any:
    return typer.Option(help=help_text, metavar=metavar, show_default=default or False, rich_help_panel=PROBLEM_SECTION)


def _function_option(signature: str) -> Any:
    return _problem_option(f"A function of ({signature}), or its digest from `flashgen list`.", "FILE.py:NAME")


# How to read one item of each option that takes a list. The other options are switches.
_PARSERS: dict[str, Callable[[str, str], object]] = {
    **dict.fromkeys(("batch", "heads", "kv_heads", "seqlen", "seqlen_k", "head_dim", "value_dim"), parsing.size),
    **dict.fromkeys(("dtype", "kv_dtype", "out_dtype"), lambda _, text: parse_dtype(text)),
    "window": parsing.window,
    **dict.fromkeys(OPTIONS, parsing.feature_option),
    "mask": parsing.mask,
    "page_size": parsing.optional_size,
}


@dataclass(frozen=True)
class ProblemOptions:
    """None is an option that was not given: it takes its default, a model's value, or no part in a filter."""

    batch: Annotated[str | None, _problem_option("Sequences.", default="1")] = None
    heads: Annotated[str | None, _problem_option("Query heads.", default="32")] = None
    kv_heads: Annotated[str | None, _problem_option("Key and value heads.", default="--heads")] = None
    seqlen: Annotated[str | None, _problem_option("Query length.", default="4k, or 1 with --kvcache")] = None
    seqlen_k: Annotated[str | None, _problem_option("Key length.", default="--seqlen, or 4k with --kvcache")] = None
    head_dim: Annotated[str | None, _problem_option(f"Of Q and K, 1 to {MAX_HEAD_DIM}.", default="128")] = None
    value_dim: Annotated[str | None, _problem_option(f"Of V, 1 to {MAX_VALUE_DIM}.", default="--head-dim")] = None
    dtype: Annotated[str | None, _problem_option("fp16, bf16, tf32, fp32 or fp8.", "TYPE", "fp16")] = None
    kv_dtype: Annotated[str | None, _problem_option("fp8, under a 16-bit Q.", "TYPE", "--dtype")] = None
    out_dtype: Annotated[str | None, _problem_option("fp32, for an output that is not rounded.", "TYPE")] = None
    causal: Annotated[bool | None, _problem_option("Mask the future, aligned bottom right.")] = None
    top_left: Annotated[bool, _problem_option("The same, aligned top left as PyTorch does.")] = False
    window: Annotated[str | None, _problem_option("The last W keys, or LEFT:RIGHT with -1 for no limit.", "W")] = None
    softcap: Annotated[str | None, _problem_option("Cap the scores with tanh, at 50 for example.", "CAP")] = None
    alibi: Annotated[bool | None, _problem_option("Lower each score by its distance.")] = None
    sinks: Annotated[bool | None, _problem_option("One more logit a head, with no value.")] = None
    mask: Annotated[str | None, _problem_option("bool, or bias for one that is added.", "KIND")] = None
    dense_mask: Annotated[bool | None, _problem_option("--mask differs from query to query.")] = None
    score_mod: Annotated[str | None, _function_option("score, b, h, q_idx, kv_idx")] = None
    mask_mod: Annotated[str | None, _function_option("b, h, q_idx, kv_idx")] = None
    block_mask: Annotated[bool | None, _problem_option("The call brings lists of blocks.")] = None
    dropout: Annotated[str | None, _problem_option("The probability of dropping, such as 0.1.", "P")] = None
    varlen: Annotated[bool | None, _problem_option("Packed sequences: the lengths are the longest.")] = None
    kvcache: Annotated[bool | None, _problem_option("Decoding over a KV cache.")] = None
    page_size: Annotated[str | None, _problem_option("Keys in a page, with --kvcache or --varlen.")] = None
    shared_kv: Annotated[bool | None, _problem_option("V is the first columns of K (latent attention).")] = None
    batch_invariant: Annotated[bool | None, _problem_option("The same bits, whatever else is batched.")] = None
    backward: Annotated[bool | None, _problem_option("The backward pass: the gradients of Q, K and V.")] = None
    bias_grad: Annotated[bool | None, _problem_option("Also the gradient of --mask bias.")] = None
    alibi_grad: Annotated[bool | None, _problem_option("Also the gradient of ALiBi's slopes.")] = None
    captured_grad: Annotated[bool | None, _problem_option("Also those of what --score-mod reads.")] = None
    # This is no option. It holds what `score_mod` and `mask_mod` name, which may take a file or the cache.
    functions: Mapping[str, list[Function]] = field(default_factory=dict)

    def values(self) -> dict[str, list[Any]]:
        """Returns the values given for each of Problem's fields."""
        given: dict[str, list[Any]] = {}
        for option, value in vars(self).items():
            if option == "functions":
                given |= value  # in place of their text
            elif option in _PARSERS and value is not None:
                parsed = (_PARSERS[option]("--" + option.replace("_", "-"), item) for item in parsing.items(value))
                given["seqlen_q" if option == "seqlen" else option] = list(dict.fromkeys(parsed))
            elif value is not None:
                given[option] = [value]
        if given.pop("top_left") == [True]:
            given["causal"] = ["top_left"]
        return given

    def combinations(self) -> list[dict[str, Any]]:
        """Returns each way to take one value from every list."""
        values = self.values()
        count = math.prod(map(len, values.values()))
        if count > MAX_PROBLEMS:
            raise ArgumentError(
                f"the lists multiply to {count} problems, and the limit is {MAX_PROBLEMS}: shorten them"
            )
        return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]

    def problems(self, gpu: Gpu) -> list[Problem]:
        """Returns every combination of the lists. With no option but the pass, that is a layer of Llama 3 8B."""
        lengths = {"seqlen_q": 1, "seqlen_k": 4096} if self.kvcache else {"seqlen_q": 4096}
        defaults: dict[str, Any] = {"heads": 32, "head_dim": 128, **lengths}
        if self.values().keys() <= {"backward"}:
            defaults |= {"kv_heads": 8, "dtype": gpu.half_dtype, "causal": True}
        return list(dict.fromkeys(Problem(**defaults | chosen) for chosen in self.combinations()))

    def admits(self, problem: Problem) -> bool:
        """Returns whether the problem matches every option that was given."""
        given = self.values()
        if "window" in given:  # a Problem drops the side that its causal mask hides
            given["window"] = [parse_window(window, problem.causal) for window in given["window"]]
        dtypes = problem.spec.dtypes
        fields: dict[str, Any] = vars(problem) | {
            "kv_dtype": dtypes.kv,
            "out_dtype": dtypes.out,
            "captured_grad": problem.captured_grad,
        }
        for name in self.functions:  # a function matches whichever gradients are wanted
            given[name] = [one and parse_function(name, one)[0].without_gradients() for one in given[name]]
            fields[name] = fields[name] and fields[name].without_gradients()
        return all(fields[name] in values for name, values in given.items())


def with_problem_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command every problem option, in place of its first parameter, which receives them together."""
    shared = {name: one for name, one in inspect.signature(ProblemOptions).parameters.items() if name != "functions"}
    _, *own = inspect.signature(command).parameters.values()

    def call(**options: Any) -> None:
        given = {name: options.pop(name) for name in shared}
        functions = {
            name: [find_function(name, item, Cache(options["cache"])) for item in parsing.items(given[name])]
            for name in FUNCTION_FIELDS
            if given[name] is not None
        }
        command(ProblemOptions(**given, functions=functions), **options)

    return with_parameters(call, command, [*own, *shared.values()])


def with_parameters(
    call: Callable[..., None], command: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Returns `call` with the command's name and help, and with these parameters for Typer to read."""
    functools.update_wrapper(call, command)
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
