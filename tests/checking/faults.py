"""Plants a fault in a real kernel, and shows that the check tells it from the correct one."""

import pytest

from flashgen.checking.correctness import check_cases
from flashgen.checking.forward_cases import problem_of
from flashgen.checking.workload import check_at_size
from flashgen.compiler import compile_source
from flashgen.errors import KernelError
from tests.checking.backward_kernels import device_of
from tests.kernels.targets import build


def with_fault(variant, old, new):
    planted = old in variant.source  # pytest would print the whole source
    assert planted, "the template has changed"
    return compile_source(variant.source.replace(old, new), variant.target)


def assert_rejected(variant, old, new):
    """Runs the short check. Returns the binary."""
    binary = with_fault(variant, old, new)
    with pytest.raises(KernelError, match="wrong result"):
        check_cases(device_of(variant), variant, binary, "short")
    return binary


def assert_passes(variant, **sizes):
    """Runs the full check, and the sampled check at these sizes. Returns the binary."""
    binary = build(variant)
    assert 0.01 < check_cases(device_of(variant), variant, binary, "full") <= 1
    assert 0 < check_at_size(device_of(variant), variant, binary, problem_of(variant.spec, **sizes), 1) <= 1
    return binary
