"""Expresses a problem's features as functions of index tensors, which FlexAttention traces and SDPA tabulates."""

from collections.abc import Callable
from typing import Any

from flashgen.bench.peers.base import Small, effective_window
from flashgen.bench.peers.graphs import as_pytorch
from flashgen.problem import Problem

Rule = Callable[[Any, Any, Any, Any], Any]  # takes batch, head, query and key; a varlen problem is one batch
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]  # takes the score, and then the same


def _diagonal_key(problem: Problem, small: Small) -> Callable[[Any], Any]:
    """Returns a function from a query's index to the index of the key on its diagonal."""
    diagonal, top_left = problem.diagonal, problem.causal == "top_left"
    if problem.varlen:
        gaps = small["cu_seqlens_k"] - small["cu_seqlens_q"]
        shifts = (gaps[:-1] if top_left else gaps[1:])[_sequences(small["cu_seqlens_q"])]
        return lambda query: query + shifts[query]
    return lambda query: query + diagonal


def _sequences(offsets: Any) -> Any:
    """Returns the index of the sequence that each packed row belongs to."""
    import torch

    return torch.repeat_interleave(offsets.diff())


def mask_rules(problem: Problem, small: Small) -> list[Rule]:
    """Returns the mask functions. A query attends to a key where all of them are true."""
    diagonal_key, (left, right) = _diagonal_key(problem, small), effective_window(problem)
    rules: list[Rule] = []
    if left >= 0:
        rules.append(lambda batch, head, query, key: key >= diagonal_key(query) - left)
    if right >= 0:
        rules.append(lambda batch, head, query, key: key <= diagonal_key(query) + right)
    if problem.dense_mask:
        rules += [_element_of(small["mask"])] * (problem.mask == "bool")
    elif problem.mask:
        padding = small["mask"][:, 0, 0]
        keeps = padding if problem.mask == "bool" else ~padding.isneginf()
        rules.append(lambda batch, head, query, key: keeps[batch, key])
    if problem.mask_mod:
        rules.append(as_pytorch(problem.mask_mod, small))
    if problem.varlen:
        of_query, of_key = _sequences(small["cu_seqlens_q"]), _sequences(small["cu_seqlens_k"])
        rules.append(lambda batch, head, query, key: of_query[query] == of_key[key])
    return rules


def score_mods(problem: Problem, small: Small) -> list[ScoreMod]:
    """Returns the functions that change a score, in their order."""
    import torch

    mods: list[ScoreMod] = []
    if cap := problem.softcap:
        mods.append(lambda score, batch, head, query, key: cap * torch.tanh(score / cap))
    if problem.alibi:
        diagonal, slopes = _diagonal_key(problem, small), small["alibi_slopes"][0]
        mods.append(lambda score, batch, head, query, key: score - slopes[head] * (key - diagonal(query)).abs())
    if problem.score_mod:
        mods.append(as_pytorch(problem.score_mod, small))
    if problem.mask == "bias":
        bias = _element_of(small["mask"])
        mods.append(lambda score, batch, head, query, key: score + bias(batch, head, query, key))
    return mods


def _element_of(mask: Any) -> Rule:
    """Returns the function that reads a mask with four axes. It ignores the index of each axis that broadcasts."""
    axes = [axis for axis in range(3) if mask.shape[axis] > 1] + [3]
    values = mask.view([mask.shape[axis] for axis in axes])
    return lambda batch, head, query, key: values[tuple([(batch, head, query, key)[axis] for axis in axes])]
