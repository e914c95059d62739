"""The CUDA device on real hardware. These need a GPU, but no build of PyTorch for it."""

import numpy as np
import pytest

from flashgen import attention
from flashgen.devices import open_device
from tests.devices.contract import VALUES, bind_multiply, check_device, download, upload
from tests.runtime.cases import SHAPE, emulated, inputs

pytestmark = pytest.mark.gpu


def test_keeps_the_contract():
    check_device(open_device("cuda:0"))


def test_the_stopwatch_times_each_launch():
    device = open_device("cuda:0")
    addresses = [upload(device) for _ in range(4)]
    stopwatch = device.stopwatch(bind_multiply(device, factor=2.0), [[address] for address in addresses])
    stopwatch()
    for address in addresses:
        np.testing.assert_array_equal(download(device, address), 2 * VALUES)
    assert 1e-4 < min(stopwatch().ms for _ in range(3)) < 1
    for address in addresses:
        device.free(address)


@pytest.mark.parametrize("head_dim", [16, 11])
def test_host_arrays_agree_with_the_emulator(head_dim):
    arrays = inputs((*SHAPE[:3], head_dim))
    results = attention(*arrays, return_lse=True, device="cuda:0")
    for result, expected in zip(results, emulated(*arrays, return_lse=True), strict=True):
        np.testing.assert_allclose(result, expected, atol=4e-3)  # two steps of fp16, between 2 and 4
