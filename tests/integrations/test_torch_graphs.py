"""Real autograd on the stand-in driver: its own thread, the current stream, and a captured training step."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import flashgen
from flashgen.runtime.arrays.libraries import PyTorch
from tests.integrations.tensors import assert_equal, gradients_of, leaves
from tests.runtime.cases import BACKWARD, PROBLEM, SHAPE, saved
from tests.runtime.test_warmup import nothing_slow
from tests.standin import on_standin
from tests.standin.arrays import capturing, new_stream
from tests.standin.machine import THREAD, contexts


class Mirror:
    """Tells flashgen that CPU tensors are on the stand-in's GPU, where each storage that it meets gets a twin."""

    def __init__(self, stream):
        self._stream, self._twins = stream, {}
        describe_tensor, empty = PyTorch.describe_tensor, PyTorch.empty

        def describe_twin(library, name, tensor, *rest):
            return describe_tensor(library, name, tensor, *rest)._replace(address=self.address(tensor))

        def empty_twin(*arguments):
            tensor, _ = empty(*arguments)
            return tensor, self.address(tensor)

        PyTorch.describe_tensor, PyTorch.empty = describe_twin, empty_twin
        PyTorch.gpu, PyTorch.current_stream = lambda *given: 0, lambda *given: stream.handle

    def address(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._twins:
            self._twins[storage.data_ptr()] = storage, contexts()[0].allocate(storage.nbytes())
        return self._twins[storage.data_ptr()][1] + tensor.data_ptr() - storage.data_ptr()

    def write(self, tensor, values):
        contexts()[0].memory.write(self.address(tensor), values)

    def read(self, tensor):
        self._stream.synchronize()
        raw = contexts()[0].memory.read(self.address(tensor), tensor.nbytes)
        return torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape)


@on_standin()
def test_a_training_step_is_captured_with_its_backward_pass_on_another_thread():
    def backward():
        gradients = torch.autograd.grad(out, tensors, dout)
        assert not THREAD.contexts
        return gradients

    stream = new_stream()
    mirror, tensors = Mirror(stream), leaves()
    dout = torch.empty_like(tensors[0])
    with capturing(stream) as replay, ThreadPoolExecutor(1) as pool:
        out = flashgen.attention(*tensors)
        gradients = pool.submit(backward).result()
    assert "attention_backward" in contexts()[0].launched and not stream.pending

    for seed in (1, 2):
        arrays = saved(seed)
        for tensor, values in zip([dout, *tensors], arrays, strict=False):
            mirror.write(tensor, values)
        replay()
        expected = [arrays[4], *flashgen.attention_backward(*arrays, device="emu:a100")[:3]]
        assert_equal(map(mirror.read, [out, *gradients]), map(torch.from_numpy, expected))


@pytest.mark.slow
@on_standin()
def test_after_a_warm_up_a_training_step_does_nothing_slow():
    Mirror(new_stream())
    flashgen.warmup(iter([PROBLEM, BACKWARD]))
    with nothing_slow(), torch.autocast("cpu", torch.half):
        assert all(gradient.shape == SHAPE for gradient in gradients_of(flashgen.attention, leaves()))
