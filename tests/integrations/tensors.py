"""The runtime tests' inputs as tensors that require gradients."""

import torch

from tests.runtime.cases import SHAPE, inputs


def leaves(shape=SHAPE, seed=0):
    return [torch.from_numpy(array).requires_grad_() for array in inputs(shape, seed=seed)]


def tensors_of(arrays):
    return {name: torch.from_numpy(array).requires_grad_(name != "mask") for name, array in arrays.items()}


def gradients_of(function, tensors, **options):
    function(*tensors, **options).sum().backward()
    return [tensor.grad for tensor in tensors]


def assert_equal(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)
