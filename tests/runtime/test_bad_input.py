"""Each bad argument is refused with its cause, before any device is opened."""

import inspect

import numpy as np
import pytest
import torch

from flashgen import attention, attention_varlen, load
from flashgen.errors import ArgumentError
from flashgen.problem import Problem
from flashgen.runtime import dispatch
from flashgen.runtime.options import OPTIONS
from tests.runtime.cases import SHAPE, inputs


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape or SHAPE, dtype)


def tensor(**options):
    return torch.zeros(SHAPE, **{"dtype": torch.half, **options})


def everywhere(array):
    return {"q": array, "k": array, "v": array}


class Unexportable:
    def __init__(self, device_type):
        self.device_type = device_type

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **options):
        raise BufferError("sharded")


Q, K, V = inputs()
LONGER = zeros(2, 6, 2, 16)
CASES = {
    "q is a list, not an array": {"q": [[1.0]]},
    "v is None": {"v": None},
    "masked array": {"k": np.ma.masked_array(K)},
    "q has shape .* four axes": {"q": Q[0]},
    "v has shape .* four axes": {"v": V[None]},
    "agree in batch": {"k": K[:1], "v": V[:1]},
    "agree in batch and head_dim": {"k": K[..., :8], "v": V[..., :8]},
    r"v has \(2, 4, 2, 16\)": {"v": V[:, :4]},
    r"v has \(2, 5, 1, 16\)": {"v": V[:, :, :1]},
    "value_dim .* is 513": {"v": zeros(2, 5, 2, 513)},
    "2 KV heads do not divide 3": {"q": zeros(2, 5, 3, 16)},
    "heads is 0": everywhere(zeros(2, 5, 0, 16)),
    "head_dim is 577": everywhere(zeros(1, 1, 1, 577)),
    "head_dim is 0": everywhere(zeros(1, 1, 1, 0)),
    "q is float16 and k is float32": {"k": zeros(dtype=np.float32)},
    "dtype float64": everywhere(zeros(dtype=np.float64)),
    "dtype object": everywhere(zeros(dtype=object)),
    "dtype int64": everywhere(tensor(dtype=torch.int64)),
    "q is a NumPy array and k is a PyTorch array": {"k": tensor()},
    "q is a NumPy array and out is a PyTorch array": {"out": tensor()},
    "device meta": everywhere(tensor(device="meta")),
    "no strided memory": everywhere(tensor().to_sparse()),
    "negated": everywhere(tensor(dtype=torch.complex64).conj().imag),
    "v requires gradients": {**everywhere(tensor()), "v": tensor(requires_grad=True)},
    "out requires gradients": {**everywhere(tensor()), "out": tensor(requires_grad=True)},
    r"cannot be exported through DLPack \(sharded\)": everywhere(Unexportable(1)),
    "DLPack device type 10": everywhere(Unexportable(10)),
    "scale is nan": {"scale": float("nan")},
    "scale is -inf": {"scale": np.float32("-inf")},
    r"scale is 3e\+38": {"scale": 3e38},
    "scale is inf": {"scale": 10**400},
    "scale is '1'": {"scale": "1"},
    "scale is True": {"scale": True},
    "scale is 1j": {"scale": 1j},
    r"scale is <Tensor of shape \(1,\)>": {"scale": torch.tensor([0.5])},
    "window is tensor": {"window": (torch.tensor(1.5), 0)},
    "scale is an array whose value cannot be read": {"scale": torch.tensor(0.5, device="meta")},
    r"causal is <Tensor of shape \(2, 2, 64, 64\)>.*mask=": {"causal": torch.ones(2, 2, 64, 64, dtype=bool)},
    "return_lse is <ndarray": {"return_lse": Q},
    "causal is 'yes'": {"causal": "yes"},
    "layout is 'sbhd'": {"layout": "sbhd"},
    r"layout is \[": {"layout": ["bshd"]},
    "precision is 'tf32' and the arrays are float16": {"precision": "tf32"},
    "precision is 'high'": {"precision": "high"},
    r"out has shape \(2, 6": {"out": LONGER},
    "out has .* dtype float32": {"out": zeros(dtype=np.float32)},
    "out is read-only": {"out": np.frombuffer(Q.tobytes(), np.float16).reshape(SHAPE)},
    "out has elements that share memory": {**everywhere(tensor()), "out": tensor()[:1].expand(SHAPE)},
    "out overlaps q": {"out": Q},
    "out overlaps k": {"out": K[::-1]},
    "out overlaps v": {"v": LONGER[:, 1:], "out": LONGER[:, :-1]},
    "stream is -1": {"stream": -1},
    "stream is 'main'": {"stream": "main"},
    "device 'tpu' is not known": {"device": "tpu"},
}


@pytest.mark.parametrize("message", CASES)
def test_is_refused(monkeypatch, message):
    monkeypatch.delattr(dispatch, "open_device")
    with pytest.raises(ArgumentError, match=message) as refusal:
        dispatch.DISPATCHERS["attention"].call({"q": Q, "k": K, "v": V, **CASES[message]})
    assert ": " in str(refusal.value)  # a remedy follows the cause


class Talkative:
    def __repr__(self):
        return "line\n" * 100


LARGE = {
    "array": np.ones((6,) * 8, bool),
    "tensor": torch.ones(2, 2, 64, 64),
    "list": [[True] * 2000] * 2000,
    "dict": {"x" * 999 + str(index): "y" * 999 for index in range(99)},
    "text": "a\n" * 10**5,
    "bytes": bytes(10**6),
    "number": -(10**5000),
    "object": Talkative(),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_large_value_is_refused_in_one_short_line(monkeypatch, kind):
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:a100")
    value, sizes = LARGE[kind], {"heads": 1, "seqlen_q": 1, "head_dim": 16}
    packed = {"q": Q[0], "k": K[0], "v": V[0], "cu_seqlens_q": [0, 5], "cu_seqlens_k": [0, 5]}
    calls = [(Problem, {**sizes, name: value}) for name in inspect.signature(Problem).parameters]
    calls += [(load, {"problem": Problem(**sizes), name: value}) for name in ("problem", "device")]
    for function, arrays in ((attention, {"q": Q, "k": K, "v": V}), (attention_varlen, packed)):
        names = inspect.signature(function).parameters.keys() & {*OPTIONS, "stream"}
        calls += [(function, {**arrays, name: value}) for name in sorted(names)]
    for function, arguments in calls:
        with pytest.raises(ArgumentError) as refusal:
            function(**arguments)
        assert len(str(refusal.value)) < 300 and "\n" not in str(refusal.value)


def test_load_needs_a_problem():
    with pytest.raises(ArgumentError, match=r"pass a flashgen\.Problem"):
        load({"heads": 2})
