"""One of vLLM's own attention layers, with the buffers and the steps that its GPU model runner would give it."""

import functools
import tempfile

import numpy as np
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from tests.integrations.vllm.models import ENGINE, SIZES

HEADS, KV_HEADS, DIM, PAGE_SIZE = 4, 2, 16, 16
REQUESTS, TOKENS = 4, 64


@functools.cache
def _model_folder():
    folder = tempfile.TemporaryDirectory()
    transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]).save_pretrained(folder.name)
    return folder


def engine_config(**changes):
    options = ENGINE | {"dtype": "float16", "max_num_batched_tokens": TOKENS, "max_model_len": 128} | changes
    return EngineArgs(model=_model_folder().name, **options).create_engine_config()


class Server:
    """Request r's token t has the rows `q[r, t]`, `k[r, t]` and `v[r, t]`. Unused parts of the cache are NaN."""

    def __init__(self, kind=Attention, *, layout="LBNHC", dim=DIM, engine=None, **options):
        self.config = config = engine_config(**engine or {})
        self.dtype, self.length, self.layers = config.model_config.dtype, config.model_config.max_model_len, {}
        self.layer = layer = self.add_layer("first", kind, dim, **options)
        self.lengths = np.zeros(REQUESTS, int)
        shapes = (HEADS, dim), (KV_HEADS, dim), (KV_HEADS, layer.head_size_v)
        self.q, self.k, self.v = (torch.randn(REQUESTS, self.length, *shape).to(self.dtype) for shape in shapes)

        pages = REQUESTS * self.length // PAGE_SIZE
        order, shape = KVCacheLayout[layout].stride_order, (3, pages, KV_HEADS, PAGE_SIZE, dim + layer.head_size_v)
        memory = torch.empty([shape[axis] for axis in order], dtype=layer.kv_cache_torch_dtype)
        memory.view(torch.uint8).fill_(255)
        layer.kv_cache = memory.permute(*np.argsort(order))[1]

        self.table = torch.randperm(pages, dtype=torch.int32).view(REQUESTS, -1)
        self.offsets, self.seq_lens = (torch.zeros(REQUESTS + extra, dtype=torch.int32) for extra in (1, 0))
        self.slots, self._widths = torch.zeros(TOKENS, dtype=torch.int64), [heads * dim for heads, dim in shapes]
        self.qkv = torch.zeros(TOKENS, sum(self._widths), dtype=self.dtype)

    def add_layer(self, name, kind=Attention, dim=DIM, **options):
        sizes = {"num_kv_heads": KV_HEADS, "cache_config": self.config.cache_config, "prefix": name}
        with set_current_vllm_config(self.config), set_default_torch_dtype(self.dtype):
            self.layers[name] = kind(HEADS, dim, dim**-0.5, **sizes, **options)
        return self.layers[name]

    @functools.cached_property
    def builder(self):
        layer = self.layer
        spec = AttentionSpec(block_size=PAGE_SIZE, num_kv_heads=KV_HEADS, head_size=layer.head_size, dtype=self.dtype)
        return layer.attn_backend.get_builder_cls()(spec, [*self.layers], self.config, torch.device("cpu"))

    def preload(self, length):
        """Caches this many tokens of the first request, with no call."""
        pages = torch.cat([self.k[0], self.v[0]], -1).unflatten(0, (-1, PAGE_SIZE)).transpose(1, 2)
        self.layer.kv_cache[self.table[0].long()], self.lengths[0] = pages, length

    def schedule(self, *queries):
        """Fills the buffers with this many new tokens of each request. What follows is padding."""
        self.queries = np.pad(queries, (0, REQUESTS - len(queries)))
        self.lengths += self.queries
        requests = np.arange(REQUESTS).repeat(self.queries)
        positions = np.concatenate([*map(np.arange, self.lengths - self.queries, self.lengths)])
        self.offsets[1:] = torch.tensor(self.queries.cumsum())
        self.seq_lens[:] = torch.tensor(self.lengths * (self.queries > 0))
        slots = self.table[requests, positions // PAGE_SIZE] * PAGE_SIZE + torch.tensor(positions % PAGE_SIZE)
        self.slots.fill_(-1)[: len(slots)] = slots
        rows = [array[requests, positions].flatten(1) for array in (self.q, self.k, self.v)]
        self.qkv.fill_(torch.nan)[: len(slots)] = torch.cat(rows, 1)

    def describe(self, requests=REQUESTS, **changes):
        offsets, lengths, tokens = self.offsets[: requests + 1], self.seq_lens[:requests], int(self.queries.sum())
        return CommonAttentionMetadata(
            query_start_loc=offsets,
            query_start_loc_cpu=offsets,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=requests,
            num_actual_tokens=tokens,
            max_query_len=int(self.queries.max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[:requests],
            slot_mapping=self.slots[:tokens],
        ).replace(**changes)

    def inputs(self, tokens=TOKENS):
        return self.qkv[:tokens].split(self._widths, 1)

    @torch.inference_mode()
    def forward(self, metadata, inputs, name="first"):
        slots = {name: metadata.slot_mapping} if metadata else {}
        with set_forward_context(metadata and {name: metadata}, self.config, slot_mapping=slots):
            return self.layers[name](*inputs).unflatten(1, (HEADS, -1))

    def step(self, *queries, **changes):
        self.schedule(*queries)
        return self.forward(self.builder.build(0, self.describe(len(queries), **changes)), self.inputs())

    def sequences(self):
        """The last step's Q, K and V of each request that was in it, in float64."""
        for request in np.flatnonzero(self.queries):
            q, k, v = (array[request, : self.lengths[request]].double().numpy() for array in (self.q, self.k, self.v))
            yield q[-self.queries[request] :], k, v
