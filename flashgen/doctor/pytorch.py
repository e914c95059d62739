"""Probes calls from PyTorch, with its streams, allocator and CUDA graphs. These run in the worker process."""

import dataclasses
import importlib
import math
import os
from collections.abc import Callable
from typing import Any

from flashgen.api import load
from flashgen.cache import Cache
from flashgen.checking.correctness import worst_error
from flashgen.checking.inputs import Case
from flashgen.checking.reference import Arithmetic
from flashgen.devices import Device
from flashgen.doctor.finding import Finding
from flashgen.problem import Problem

PROBLEM = Problem(heads=2, seqlen_q=200, head_dim=64, dtype="fp16", causal=True)
CASE = Case("peaked", PROBLEM, 1 / math.sqrt(PROBLEM.head_dim))

# A scenario takes torch, a call on some tensors, and a function that writes their real values. It returns the call's
# results.
Scenario = Callable[[Any, Callable[[], Any], Callable[[], None]], Any]


def side_stream(torch: Any, call: Callable[[], Any], write_inputs: Callable[[], None]) -> Any:
    """Calls on a side stream whose inputs are written late, so a launch on any other stream reads zeros."""
    with torch.cuda.stream(torch.cuda.Stream()):
        busy_work = torch.ones(4096, 4096, device="cuda")
        torch.mm(busy_work, busy_work)
        write_inputs()
        return call()


def graph_replay(torch: Any, call: Callable[[], Any], write_inputs: Callable[[], None]) -> Any:
    """Writes the inputs after the capture, so a launch that was not captured leaves a stale result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    write_inputs()
    graph.replay()
    return results


SCENARIOS: dict[str, Scenario] = {"PyTorch side stream": side_stream, "PyTorch graph replay": graph_replay}


def run_scenario(device: Device, name: str, cache: Cache) -> Finding:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return Finding(name, "skipped", "PyTorch is not installed")
    if not torch.cuda.is_available():
        return Finding(name, "skipped", f"PyTorch {torch.__version__} has no CUDA here")

    os.environ["FLASHGEN_VERIFY"] = "0"  # a fallback would hide the very kernel that is being probed
    torch.cuda.set_device(device.name)
    kernel, inputs = load(PROBLEM, device=device, cache=cache), CASE.inputs()
    values = [torch.from_numpy(x[0][None]).cuda() for x in (inputs.q, inputs.k, inputs.v)]
    tensors = [torch.zeros_like(x) for x in values]

    def call() -> Any:
        return kernel(*tensors, return_lse=True)

    def write_inputs() -> None:
        for tensor, x in zip(tensors, values, strict=True):
            tensor.copy_(x)

    call()  # loads the module, which would otherwise make the streams wait for each other
    torch.cuda.synchronize()
    results = SCENARIOS[name](torch, call, write_inputs)
    torch.cuda.synchronize()
    out, lse = (result.cpu().numpy() for result in results)
    ratio = worst_error(inputs, out, lse, Arithmetic.of(PROBLEM.dtype)).ratio
    return dataclasses.replace(Finding.of_ratio(name, ratio, CASE.seed), source=kernel.source)
