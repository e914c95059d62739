"""Tensors that are more than their memory, as inputs and as the gradients that autograd hands over."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import flashgen
from flashgen.runtime.dispatch import DISPATCHERS
from tests.integrations.tensors import assert_equal, leaves


def second_of(tensor, wrap):
    """A view with an offset, whose address is not null even if its storage's is."""
    return wrap(torch.stack([tensor, tensor])[1])


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def lazy_zeros(tensor):
    return torch._efficientzerotensor((2, *tensor.shape), dtype=tensor.dtype)[1]


@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, freed, lazy_zeros])
def test_a_view_of_no_memory_is_never_read(wrap):
    q, k, v = (tensor.detach() for tensor in leaves())
    with pytest.raises(ValueError, match="k has no strided memory"):
        DISPATCHERS["attention"].call({"q": q, "k": second_of(k, wrap), "v": v})


@pytest.mark.parametrize("training", [False, True])
def test_the_result_of_a_collective_is_an_input(training):
    q, k, v = (tensor.detach() for tensor in leaves())
    q.requires_grad_(training)
    actual, expected = flashgen.attention(q, second_of(k, AsyncCollectiveTensor), v), flashgen.attention(q, k, v)
    assert torch.equal(actual, expected)
    if training:
        assert_equal(torch.autograd.grad(actual.sum(), q), torch.autograd.grad(expected.sum(), q))


@pytest.mark.parametrize("which", [0, 1], ids=["out", "lse"])
@pytest.mark.parametrize(
    "form, factor",
    [(AsyncCollectiveTensor, 1), (torch._neg_view, -1), (lazy_zeros, 0), (torch.Tensor.to_sparse, 1)],
    ids=["wrapper", "negated", "zeros", "sparse"],
)
def test_a_gradient_of_any_form(form, factor, which):
    tensors = leaves()
    result = flashgen.attention(*tensors, return_lse=True, deterministic=True)[which]
    gradient = torch.randn_like(result)
    actual = torch.autograd.grad(result, tensors, second_of(gradient, form), retain_graph=True)
    assert_equal(actual, torch.autograd.grad(result, tensors, factor * gradient))


def test_a_batch_of_gradients():
    tensors = leaves()
    out = flashgen.attention(*tensors, deterministic=True)
    douts = torch.stack([torch.randn_like(out), torch.randn_like(out)])
    batched = torch.autograd.grad(out, tensors, douts, is_grads_batched=True, retain_graph=True)
    assert_equal([gradients[1] for gradients in batched], torch.autograd.grad(out, tensors, douts[1]))
