"""Expresses a problem's features as functions of index tensors, which FlexAttention traces and SDPA tabulates."""

from collections.abc import Callable
from typing import Any

from flashgen.bench.peers.base import Small, effective_window
from flashgen.problem import Problem

Rule = Callable[[Any, Any, Any, Any], Any]  # takes batch, head, query and key; a varlen problem is one batch


def _diagonal_key(problem: Problem, small: Small) -> Callable[[Any, Any], Any]:
    """Returns a function from (batch, query index) to the key index on that query's diagonal."""
    diagonal, top_left = problem.diagonal, problem.causal == "top_left"
    if problem.varlen:
        gaps = small["cu_seqlens_k"] - small["cu_seqlens_q"]
        shifts = (gaps[:-1] if top_left else gaps[1:])[_sequences(small["cu_seqlens_q"])]
        return lambda batch, query: query + shifts[query]
    return lambda batch, query: query + diagonal


def _sequences(offsets: Any) -> Any:
    """Returns the index of the sequence that each packed row belongs to."""
    import torch

    return torch.repeat_interleave(offsets.diff())


def mask_rules(problem: Problem, small: Small) -> list[Rule]:
    """Returns the mask functions. A query attends to a key where all of them are true."""
    diagonal_key, (left, right) = _diagonal_key(problem, small), effective_window(problem)
    rules: list[Rule] = []
    if left >= 0:
        rules.append(lambda batch, head, query, key: key >= diagonal_key(batch, query) - left)
    if right >= 0:
        rules.append(lambda batch, head, query, key: key <= diagonal_key(batch, query) + right)
    if problem.mask:
        padding = small["mask"][:, 0, 0]
        keeps = padding if problem.mask == "bool" else ~padding.isneginf()
        rules.append(lambda batch, head, query, key: keeps[batch, key])
    if problem.varlen:
        of_query, of_key = _sequences(small["cu_seqlens_q"]), _sequences(small["cu_seqlens_k"])
        rules.append(lambda batch, head, query, key: of_query[query] == of_key[key])
    return rules


def bias_terms(problem: Problem, small: Small) -> list[Rule]:
    """Returns the functions whose values are added to the score, after any softcap."""
    terms: list[Rule] = []
    if problem.alibi:
        diagonal_key, slopes = _diagonal_key(problem, small), small["alibi_slopes"][0]
        terms.append(lambda batch, head, query, key: -slopes[head] * (key - diagonal_key(batch, query)).abs())
    if problem.mask == "bias":
        bias = small["mask"][:, 0, 0]
        terms.append(lambda batch, head, query, key: bias[batch, key])
    return terms
