"""What a benchmark's worker uses of PyTorch, over the stand-in driver. It has no attention of its own."""

import contextlib
from types import SimpleNamespace

from flashgen.runtime.arrays.capsule import read_capsule
from tests.standin import arrays

__version__ = "0.0+double"


class Tensor(arrays.Tensor):
    def contiguous(self):
        return self

    def detach(self):
        return self.view(self.shape, self.steps)

    def requires_grad_(self):
        self.requires_grad = True
        return self


def from_dlpack(capsule):
    form, address, _ = read_capsule("a lent tensor", capsule)
    block = SimpleNamespace(address=address, stream=arrays.current_stream(0), capsule=capsule)
    return Tensor(block, form.shape, form.dtype)


def _new_stream():
    stream = arrays.new_stream()
    stream.cuda_stream = stream.handle
    return stream


class _Graph:
    def replay(self):
        arrays.current_stream(0).replay(self.recording)


@contextlib.contextmanager
def _capture(graph, stream):
    with arrays.using(stream), arrays.capturing(stream):
        graph.recording = stream.capture
        yield


def _ignore(setting):
    return None


def _grad(out, leaves, dout, retain_graph=False):
    return (out.backward if retain_graph else vars(out).pop("backward"))(dout)


def use_deterministic_algorithms(mode):
    _settings.deterministic = mode


def are_deterministic_algorithms_enabled():
    return _settings.deterministic


_settings = SimpleNamespace(deterministic=False)
autograd, enable_grad = SimpleNamespace(grad=_grad), contextlib.nullcontext
utils = SimpleNamespace(deterministic=SimpleNamespace())
set_grad_enabled = set_float32_matmul_precision = _ignore
cuda = SimpleNamespace(
    is_available=lambda: True,
    set_device=_ignore,
    Stream=_new_stream,
    stream=arrays.using,
    CUDAGraph=_Graph,
    graph=_capture,
)
