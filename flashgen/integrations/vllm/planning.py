"""What the back ends share: the sizes of a step, the kernels to load before traffic, and the prepared calls."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.v1.attention.backend import max_decode_query_len

from flashgen.api import attention_varlen, load, prepare, warmup
from flashgen.arithmetic import ceil_div
from flashgen.cache import Cache
from flashgen.devices import default_device_name, open_device
from flashgen.integrations.common import Tensor
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.runtime.dispatch import MAX_PLANS
from flashgen.runtime.kernel import Kernel

# A graph is captured as if every request had the model's whole context. The stated lengths only steer the choice of
# kernel, so they are held to sizes that `flashgen tune` can time, and that still split a long request's keys.
MOST_KEYS = 2**15
MOST_KEYS_IN_BATCH = 2**21
FEWEST_KEYS = 2**12


@dataclasses.dataclass(frozen=True)
class StepLimits:
    """The most requests, new tokens and keys of one request that a step can have."""

    requests: int
    tokens: int
    keys: int
    decode_tokens: int  # of one request, with its speculated ones

    @classmethod
    def of(cls, config: Any) -> "StepLimits":
        scheduler, keys = config.scheduler_config, config.model_config.max_model_len
        return cls(scheduler.max_num_seqs, scheduler.max_num_batched_tokens, keys, max_decode_query_len(config))

    def stated(self, requests: int, queries: int, keys: int) -> tuple[int, int]:
        """Returns `max_seqlen_q` and `max_seqlen_k`. They are rounded up, so that many steps share a prepared call."""
        most_keys = min(self.keys, MOST_KEYS, max(MOST_KEYS_IN_BATCH // _rounded_up(requests), FEWEST_KEYS))
        queries = min(_rounded_up(queries), self.tokens)
        return queries, min(_rounded_up(keys), most_keys)

    def problems(self, layer: Problem, *, prompts: bool = True, decodes: bool = True) -> tuple[Problem, ...]:
        """Returns the layer's largest steps. A warm-up of these covers every other."""
        steps = [(1, self.tokens), (self.requests, ceil_div(self.tokens, self.requests))] * prompts
        steps += [(self.requests, self.decode_tokens)] * decodes
        problems = []
        for requests, queries in steps:
            queries, keys = self.stated(requests, min(queries, self.keys), self.keys)
            problems.append(dataclasses.replace(layer, batch=requests, seqlen_q=queries, seqlen_k=keys))
        return tuple(dict.fromkeys(problems))


def _rounded_up(size: int) -> int:
    return 1 << max(int(size) - 1, 0).bit_length()


def device_name_of(device: torch.device) -> str:
    if device.type != "cuda":
        return default_device_name()
    return f"cuda:{torch.cuda.current_device() if device.index is None else device.index}"


@functools.cache  # vLLM makes a builder for each group of layers, and makes them all again after profiling
def warm_up(problems: tuple[Problem, ...], device: str) -> None:
    warmup(problems, device=device)


@functools.cache
def invariant_kernel(problem: Problem, device: str) -> Kernel:
    """Returns a kernel that gives a token the same bits in any chunk of its prompt, and in a decode.

    The other requests decide where vLLM cuts a prompt, so `batch_invariant` is not enough. The keys must not be split,
    and no row may have a vote on another's rescaling.
    """
    pins: dict[str, Any] = {"splits": 1}
    if "lazy_rescale" in variants(problem, open_device(device).gpu, pins)[0].config:
        pins["lazy_rescale"] = False
    warm_up((), device)  # the kernel that appends
    return load(problem, device=device, config=pins)


_prepared: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()  # by the form of a step


class PackedCall:
    """One layer's `attention_varlen`. The first layer prepares a step, and that call serves all the layers like it."""

    def __init__(self, arrays: dict[str, Tensor], **options: Any) -> None:
        """`arrays` are the layer's own, such as its ALiBi slopes."""
        self._arrays, self._options = arrays, options
        forms = {name: (array.shape, array.stride(), array.dtype, array.device) for name, array in arrays.items()}
        self._kind = repr((forms, options))

    def __call__(
        self, lengths: tuple[int, int], q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, **named: Tensor
    ) -> Any:
        """`lengths` are the stated maxima."""
        parts = [Cache.generation, self._kind, lengths, offsets.shape, *named]
        for array in q, k, v, *named.values():
            parts += array.shape, array.stride(), array.dtype
        named |= self._arrays
        if (call := _prepared.get(key := tuple(parts))) is None:
            options = {"max_seqlen_q": lengths[0], "max_seqlen_k": lengths[1], **self._options}
            # A prepared call keeps the arrays that come by keyword. It gets views, which then let go of their memory.
            views = {name: array.view_as(array) for name, array in named.items()}
            call = _prepared[key] = prepare(attention_varlen, q, k, v, offsets, **views, **options)
            for view in views.values():
                view.set_()
            if len(_prepared) > MAX_PLANS:
                _prepared.popitem(last=False)  # evicts the oldest
        return call(q, k, v, offsets, **named)


class KernelCall:
    """The same call on one kernel, whatever the step."""

    def __init__(self, kernel: Kernel, arrays: dict[str, Tensor], **options: Any) -> None:
        self._call = functools.partial(kernel, **arrays, **options)

    def __call__(self, lengths: tuple[int, int], *arrays: Tensor, **named: Tensor) -> Any:
        return self._call(*arrays, **named)
