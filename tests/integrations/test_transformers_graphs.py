"""The attention calls of `generate_batch`, captured and replayed on the stand-in driver as they are on a GPU."""

import collections

import pytest
import torch

from flashgen.integrations import transformers_batching
from flashgen.integrations.transformers import register
from flashgen.runtime.arrays.libraries import PyTorch
from flashgen.runtime.arrays.traced import TRACED
from tests.integrations.models import generate, generate_batch, tiny, tokens
from tests.integrations.test_torch_graphs import Mirror
from tests.integrations.test_transformers_batching import PADDED
from tests.standin import on_standin
from tests.standin.arrays import capturing, new_stream
from tests.standin.machine import contexts


def storage_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Graphs:
    """Keeps a graph for each form of call, captured after one run. Every result comes from a replay."""

    def __init__(self):
        self._stream, self._graphs, self.replays = new_stream(), {}, collections.Counter()
        self._mirror = mirror = Mirror(self._stream)
        torch.Tensor.twin, TRACED[PyTorch].address = lambda tensor: mirror.address(tensor), "{}.twin()"

    def replayed(self, function):
        def call(*args, **options):
            values = *args, *options.values()
            tensors = [value for value in values if torch.is_tensor(value)]
            key = tuple(
                (one.shape, one.stride(), one.storage_offset()) if torch.is_tensor(one) else one for one in values
            )
            if key not in self._graphs:
                self._upload(tensors, tensors)
                function(*args, **options)
                self._stream.synchronize()
                with capturing(self._stream) as replay:
                    self._graphs[key] = replay, tensors, function(*args, **options)
            replay, captured, out = self._graphs[key]
            self._upload([*captured, out], [*tensors, torch.full_like(out, torch.nan)])
            replay()
            self.replays[function.__name__, key] += 1
            if "block_table" in options:  # the call has appended to the cache
                storage_of(args[1]).copy_(self._mirror.read(storage_of(captured[1])))
            result = self._mirror.read(out)
            assert result.isfinite().all()
            return result

        return call

    def _upload(self, places, tensors):
        for place, tensor in zip(places, tensors, strict=True):
            self._mirror.write(storage_of(place), storage_of(tensor).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mistral"])
@on_standin(gpu="h100", sms=4)
def test_padded_steps_replay_with_other_lengths(name):
    register()
    graphs, torch.compile = Graphs(), lambda function, **_: function
    for function in transformers_batching.attention_varlen, transformers_batching.attention_with_kvcache:
        setattr(transformers_batching, function.__name__, graphs.replayed(function))

    first, second = tokens(length=11).tolist()
    prompts, sizes = [first, second[:3], second[2:9]], {"head_dim": 64, "num_hidden_layers": 1}
    ours, logprobs = generate_batch(tiny(name, **sizes).half(), prompts, 5, **PADDED, max_requests_per_batch=4)
    for prompt, generated, found in zip(prompts, ours, logprobs, strict=True):
        expected, logits = generate(tiny(name, "eager", **sizes).half().float(), torch.tensor([prompt]), 5)
        assert prompt + generated == expected[0].tolist()
        torch.testing.assert_close(found, logits[:, 0].log_softmax(-1).amax(-1), rtol=0, atol=0.02)
    again = {function for (function, _), count in graphs.replays.items() if count > 2}
    assert ("attention_with_kvcache" if name == "llama" else "attention_varlen") in again
    assert not [kernel for kernel in contexts()[0].launched if "copy" in kernel]
