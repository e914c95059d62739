"""Prepares flashgen and each peer to be timed on the shared buffers."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flashgen.bench.peers import KvSource, Peer, Unsupported, timed_pass, unpaged, with_narrow_v
from flashgen.bench.samples import LATENT_O
from flashgen.cache import Cache
from flashgen.checking.compact import Array, BenchmarkInputs
from flashgen.checking.layout import POISON
from flashgen.devices import Device, Timing
from flashgen.errors import KernelError
from flashgen.runtime.arrays import TensorDesc, TensorRef
from flashgen.runtime.arrays.capsule import CUDA, make_capsule
from flashgen.runtime.bind import bind_call, function_for
from flashgen.runtime.options import BLOCK_NUMBERS
from flashgen.runtime.prepared import prepare_call
from flashgen.runtime.selection import Choice
from flashgen.spec.features import FUNCTION_FIELDS

Calls = Sequence[Sequence[int]]  # each has the addresses of `BenchmarkInputs.arrays`, which start with Q
WARM_UP_CALLS = 3  # a peer compiles, tunes and plans in its first calls, and none of that can be captured
_REASON_LENGTH = 300
# The peers of one problem share the contiguous copies of its pages, which are found by the pages' address.
_copies: weakref.WeakKeyDictionary[BenchmarkInputs, dict[int, Any]] = weakref.WeakKeyDictionary()


class TimedCandidate(NamedTuple):
    stopwatch: Callable[[], Timing]
    outputs: Callable[[], Mapping[str, int]]  # where the timed launches' results for the first inputs lie, compact
    owner: object = None  # of memory whose bare address the graph holds, such as a block mask or a saved LSE
    note: str = ""  # how its inputs differ from flashgen's


def reason(*causes: object) -> str:
    return " ".join(" ".join(map(str, causes)).split())[:_REASON_LENGTH]


def _form(array: Array) -> TensorDesc:
    return TensorDesc.compact(array.shape, array.dtype.name)


def _by_name(compact: BenchmarkInputs, calls: Calls) -> list[dict[str, int]]:
    """Returns each call's addresses by name. All share the first's small arrays, which a peer reads only once."""
    named = [dict(zip(compact.arrays, addresses, strict=True)) for addresses in calls]
    return [call | {name: named[0][name] for name in compact.small} for call in named]


def _numbers(compact: BenchmarkInputs) -> dict[str, Any]:
    """Returns the numbers that the problem's functions capture, and the sizes of any listed blocks."""
    names = [scalar.name for function in compact.problem.spec.functions for scalar in function.scalars]
    return {name: value for name, value in compact.scalars.items() if name in names or name in BLOCK_NUMBERS}


def prepare_flashgen(
    device: Device,
    compact: BenchmarkInputs,
    calls: Calls,
    choice: Choice,
    cache: Cache,
    allocate: Callable[[int], int],
    deterministic: bool,
) -> TimedCandidate:
    """Times all that the public function would launch: any copies, tile lists, counter reset and split-KV combine."""
    problem, function, named = compact.problem, function_for(compact.problem), _by_name(compact, calls)
    inputs = {keyword: arg for keyword, arg in problem.spec.keywords.items() if not arg.written or arg.name == "out"}
    inputs = {keyword: arg for keyword, arg in inputs.items() if arg.name in compact.arrays}
    given, forms = [arg.name for arg in inputs.values()], {}
    for keyword, arg in inputs.items():
        shape, dtype = compact.arrays[arg.name]
        forms[keyword] = _form(Array(shape[-len(arg.dims) :], dtype))
        if compact.is_view(arg.name):
            forms[keyword] = forms[keyword]._replace(shape=(*forms[keyword].shape[:-1], problem.value_dim))
    options = {"deterministic": deterministic, "out_dtype": problem.out_dtype}
    options |= {name: getattr(problem, name) for name in (*FUNCTION_FIELDS, "dropout", "bias_grad", "alibi_grad")}
    options = {name: value for name, value in options.items() if value} | _numbers(compact)
    bound = bind_call(function, forms, options, served=problem.spec)
    plan = prepare_call(bound._replace(problem=problem), choice, device, cache)
    scratch, no_lse = allocate(plan.scratch_bytes), () if problem.backward else (0,)
    arguments = [(scratch, *(call[name] for name in (*given, *plan.allocated)), *no_lse) for call in named]
    plan.run(0, *arguments[0])  # the driver loads a kernel at its first launch
    outputs = {name: named[0][name] for name in plan.allocated or ["out"]}
    for name, address in outputs.items():
        device.fill(address, np.uint8(POISON), compact.arrays[name].nbytes)
    return TimedCandidate(device.stopwatch(plan.run, arguments), lambda: outputs)


def start_pytorch(device: Device) -> int:
    """Makes the GPU PyTorch's current one, and returns its index."""
    import torch

    if not torch.cuda.is_available():
        raise ImportError(f"PyTorch {torch.__version__} cannot use this GPU")
    index = int(device.name.removeprefix("cuda:"))
    torch.cuda.set_device(index)
    torch.set_grad_enabled(False)
    return index


def _as_tensor(array: Array, address: int, gpu: int) -> Any:
    """Returns a tensor over the memory that flashgen reads. FP8 goes as bytes, which every DLPack version takes."""
    import torch

    if array.dtype.name.startswith("float8"):
        return _as_tensor(array._replace(dtype=np.dtype(np.uint8)), address, gpu).view(getattr(torch, array.dtype.name))
    return torch.from_dlpack(make_capsule(TensorRef(_form(array), address, None), CUDA, gpu))


def _unpaged(compact: BenchmarkInputs, small: Mapping[str, Any], pages: Any) -> Any:
    copies = _copies.setdefault(compact, {})
    if pages.data_ptr() not in copies:
        copies[pages.data_ptr()] = unpaged(compact.problem, small, pages)
    return copies[pages.data_ptr()]


def prepare_peer(
    device: Device, compact: BenchmarkInputs, calls: Calls, peer: Peer, deterministic: bool
) -> TimedCandidate:
    """Times the peer. Raises Unsupported if it declines, or KernelError if it may have harmed the process."""
    import torch

    gpu, problem, arrays, named = start_pytorch(device), compact.problem, compact.arrays, _by_name(compact, calls)
    torch.set_float32_matmul_precision("high" if problem.dtype == "tf32" else "highest")
    if deterministic != torch.are_deterministic_algorithms_enabled():  # the switch imports Inductor, which is slow
        torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # a peer would pay for filling each new tensor
    given, results = ((*"qkv", "dout"), ("dq", "dk", "dv")) if problem.backward else ("qkv", ("out",))
    inputs = {call["q"]: [_as_tensor(arrays[name], call[name], gpu) for name in given] for call in named}
    small = {name: _as_tensor(arrays[name], named[0][name], gpu) for name in compact.small} | _numbers(compact)
    first, stream = named[0]["q"], torch.cuda.Stream()
    device.synchronize()
    # Autograd runs a backward pass on its forward's stream, so that has to be the one that is captured.
    with warnings.catch_warnings(record=True) as heard, torch.cuda.stream(stream):
        warnings.simplefilter("always")
        try:
            attend = peer.prepare(problem, small, f"cuda:{gpu}")
            if (keys := peer.keys(problem)) is KvSource.UNPAGED:
                for tensors in inputs.values():
                    tensors[1:] = [_unpaged(compact, small, pages) for pages in tensors[1:]]
            passes = {q: timed_pass(attend, *with_narrow_v(problem, tensors)) for q, tensors in inputs.items()}
            for _ in range(WARM_UP_CALLS):
                passes[first]()
        except Exception as error:
            device.synchronize(stream.cuda_stream)  # a fault on the GPU is no refusal
            raise Unsupported(reason(str(error) or repr(error), *_explanations(heard))) from None
    device.synchronize(stream.cuda_stream)

    made: dict[int, Sequence[Any]] = {}  # kept, or one block would take every output and stay in L2
    contiguous: dict[str, Any] = {}

    def launcher(stream: int, q: int, *others: int) -> None:
        made[q] = passes[q]()

    def capture(queue: Callable[[int], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            queue(stream.cuda_stream)
        replay: Callable[[], None] = graph.replay
        return replay

    def outputs() -> dict[str, int]:
        for name, tensor in zip(results, made[first], strict=True):
            (shape, dtype), found = arrays[name], tuple(tensor.shape)
            if (found, str(tensor.dtype).removeprefix("torch.")) != (shape, dtype.name):
                raise KernelError(f"its {name} is {found} of {tensor.dtype}, and should be {shape} of {dtype}")
            contiguous[name] = tensor.contiguous()
        addresses = {name: int(tensor.data_ptr()) for name, tensor in contiguous.items()}
        return {LATENT_O: addresses["out"]} if keys is KvSource.LATENT else addresses

    try:
        stopwatch = device.stopwatch(launcher, calls, capture)
    except Exception as error:
        raise KernelError(reason("it cannot be captured in a graph:", error)) from None
    return TimedCandidate(stopwatch, outputs, (attend, passes), keys.value)


def _explanations(heard: list[warnings.WarningMessage]) -> list[str]:
    """Returns the warnings that say why a backend declined, since PyTorch's error says only that none is left."""
    texts = (str(warning.message).partition("(Triggered internally")[0] for warning in heard)
    return [text for text in texts if "not used because" not in text and "runtime disabled" not in text]
