"""What a peer is, and the rules that several share."""

import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any

from flashgen.problem import Problem, Window

Attend = Callable[[Any, Any, Any], Any]  # from Q, K and V to the output, all shaped as in `Compact.arrays`
Small = Mapping[str, Any]  # the tensors of `Compact.small`


class Refusal(Exception):
    """The peer does not serve this problem."""


class Keys(StrEnum):
    """How a peer gets K and V. The value is the note beside its time."""

    SHARED = ""
    UNPAGED = "it reads a contiguous copy of the pages, made outside the timed span"
    LATENT = "its V is the first columns of K, so it moves about half of the bytes that are counted"


class Peer(ABC):
    def keys(self, problem: Problem) -> Keys:
        return Keys.SHARED

    @abstractmethod
    def load(self) -> str:
        """Import the peer, and give its version. Raises whatever the import raises."""

    @abstractmethod
    def prepare(self, problem: Problem, small: Small, device: Any) -> Attend:
        """Do what a model would do once, outside the timed span. Here or in the call, any exception is a refusal."""


def timed_pass(attend: Attend, q: Any, k: Any, v: Any, dout: Any = None) -> Callable[[], Sequence[Any]]:
    """A function that gives O. With `dout` the forward pass runs now, and the function gives dQ, dK and dV."""
    import torch

    if dout is None:
        return lambda: [attend(q, k, v)]
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    with torch.enable_grad():
        out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)


def unpaged(problem: Problem, small: Small, pages: Any) -> Any:
    """A copy of a paged K or V, as (batch, seqlen_k, kv_heads, dim)."""
    return pages[small["table"]].flatten(1, 2)[:, : problem.seqlen_k].contiguous()


def dense(problem: Problem) -> Problem:
    """A benchmark's caches are full, so one that is contiguous needs no lengths and no mask for them."""
    return replace(problem, kvcache=False, page_size=None) if problem.kvcache else problem


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def refuse(problem: Problem, *features: str, why: str = "it does not take") -> None:
    """Raises if the problem has any of these: fields of Problem, or "fp8"."""
    present = {**vars(problem), "fp8": problem.dtype == "fp8", "value_dim": problem.value_dim != problem.head_dim}
    names = {
        "fp8": "FP8 descales",
        "page_size": "pages",
        "alibi": "ALiBi",
        "mask": "a mask",
        "value_dim": "a value dim of its own",
    }
    if found := [names.get(feature, feature) for feature in features if present[feature]]:
        raise Refusal(f"{why} {' or '.join(found)}")


def is_causal(problem: Problem) -> bool:
    """A causal mask hides nothing from a single query at the end of its keys, so no peer is slowed with one."""
    return bool(problem.causal) and problem.diagonal < problem.seqlen_k - 1


def band(problem: Problem) -> Window:
    """The window and the causal mask as one, with -1 for no limit."""
    return problem.window or (-1, 0 if is_causal(problem) else -1)


def renamed(small: Small, **names: str) -> dict[str, Any]:
    """Those of these tensors that the problem has, under the peer's names for them."""
    return {theirs: small[ours] for ours, theirs in names.items() if ours in small}


def require_bottom_right(problem: Problem) -> None:
    uses_places = is_causal(problem) or problem.window or problem.alibi
    if uses_places and problem.diagonal != problem.seqlen_k - problem.seqlen_q:
        raise Refusal("it aligns queries with keys only bottom right")


def even_offsets(problem: Problem, length: int, device: Any) -> Any:
    """For a function that wants offsets where the problem has none. Every sequence is as long as its bound."""
    import torch

    return torch.arange(problem.batch + 1, dtype=torch.int32, device=device) * length
