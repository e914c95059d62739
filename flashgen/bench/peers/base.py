"""The interface of a peer, and the helpers that several peers share."""

import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any

from flashgen.problem import Problem, Window

Attend = Callable[[Any, Any, Any], Any]  # maps Q, K and V to the output, all shaped as in `BenchmarkInputs.arrays`
Small = Mapping[str, Any]  # the tensors of `BenchmarkInputs.small`, and the numbers of its `scalars`


class Unsupported(Exception):
    """The peer does not support this problem."""


class KvSource(StrEnum):
    """Says how a peer receives K and V. The value is the note printed beside its time."""

    SHARED = ""
    UNPAGED = "it reads a contiguous copy of the pages, made outside the timed span"
    LATENT = "its V is the first columns of K, so it moves about half of the bytes that are counted"


class Peer(ABC):
    def keys(self, problem: Problem) -> KvSource:
        return KvSource.SHARED

    @abstractmethod
    def load(self) -> str:
        """Imports the peer and returns its version. Raises whatever the import raises."""

    @abstractmethod
    def prepare(self, problem: Problem, small: Small, device: Any) -> Attend:
        """Does the setup that a model would do once, untimed, and returns the function to time.

        Any exception from this method or from that function is reported as a refusal.
        """


def timed_pass(attend: Attend, q: Any, k: Any, v: Any, dout: Any = None) -> Callable[[], Sequence[Any]]:
    """Returns a function that computes O. Given `dout`, O is computed now, and the function computes dQ, dK and dV."""
    import torch

    if dout is None:
        return lambda: [attend(q, k, v)]
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    with torch.enable_grad():
        out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)


def unpaged(problem: Problem, small: Small, pages: Any) -> Any:
    """Returns a contiguous copy of a paged K or V: (batch, seqlen_k, kv_heads, dim), or packed if the queries are."""
    import torch

    if not problem.varlen:
        return pages[small["block_table"]].flatten(1, 2)[:, : problem.seqlen_k].contiguous()
    sequences = zip(small["block_table"], small["seqused_k"].tolist(), strict=True)
    return torch.cat([pages[row].flatten(0, 1)[:length] for row, length in sequences])


def with_narrow_v(problem: Problem, tensors: Sequence[Any]) -> list[Any]:
    """Returns Q, K, V and any others. A V that lies in K's memory has K's width until it is sliced here."""
    q, k, v, *others = tensors
    return [q, k, v[..., : problem.value_dim] if problem.shared_kv else v, *others]


def dense(problem: Problem) -> Problem:
    """Returns a KV-cache problem as a dense one. A benchmark's caches are full, so they need no lengths or mask."""
    return replace(problem, kvcache=False, page_size=None) if problem.kvcache else problem


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def reject_features(
    problem: Problem, *features: str, why: str = "it does not take", takes_functions: bool = False
) -> None:
    """Raises Unsupported if the problem has any of these features, which are fields of Problem or "fp8".

    No peer takes K and V in another type than Q, or writes an output that is wider than its inputs.
    """
    present = {**vars(problem), "fp8": problem.dtype == "fp8", "value_dim": problem.value_dim != problem.head_dim}
    names = {
        "fp8": "FP8 descales",
        "kv_dtype": "an FP8 cache under a 16-bit Q",
        "out_dtype": "an fp32 output",
        "page_size": "pages",
        "alibi": "ALiBi",
        "mask": "a mask",
        "value_dim": "a value dim of its own",
    }
    for feature in "kv_dtype", "out_dtype":
        if present[feature]:
            raise Unsupported(f"it does not take {names[feature]}")
    if problem.dropout:
        raise Unsupported("its dropout keeps other scores, so its output could not be checked")
    if problem.spec.added_gradients:
        raise Unsupported("this benchmark asks a peer only for the gradients of Q, K and V")
    if (problem.spec.functions or problem.block_mask) and not takes_functions:
        raise Unsupported("this benchmark gives functions and block masks only to FlexAttention")
    if found := [names.get(feature, feature) for feature in features if present[feature]]:
        raise Unsupported(f"{why} {' or '.join(found)}")


def is_causal(problem: Problem) -> bool:
    """Returns whether the causal mask excludes any key. For one query at the last key it does not, so peers skip it."""
    return bool(problem.causal) and problem.diagonal < problem.seqlen_k - 1


def effective_window(problem: Problem) -> Window:
    """Returns the window and the causal mask as one (left, right) window, with -1 for no limit."""
    return problem.window or (-1, 0 if is_causal(problem) else -1)


def renamed(small: Small, **names: str) -> dict[str, Any]:
    """Returns those of the named tensors that the problem has, under the peer's argument names."""
    return {theirs: small[ours] for ours, theirs in names.items() if ours in small}


def require_bottom_right(problem: Problem) -> None:
    uses_places = is_causal(problem) or problem.window or problem.alibi
    if uses_places and problem.diagonal != problem.seqlen_k - problem.seqlen_q:
        raise Unsupported("it aligns queries with keys only bottom right")


def offsets(problem: Problem, small: Small, device: Any) -> tuple[Any, Any]:
    """Returns `cu_seqlens_q` and `cu_seqlens_k`, for a function that needs both even where the problem has neither."""
    import torch

    steps = torch.arange(problem.batch + 1, dtype=torch.int32, device=device)
    keys = steps * problem.seqlen_k
    if "seqused_k" in small:
        keys[1:] = small["seqused_k"].cumsum(0)
    return small.get("cu_seqlens_q", steps * problem.seqlen_q), keys
