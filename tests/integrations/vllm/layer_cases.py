"""Direct calls to the back ends through vLLM's own layers: on the emulator, and in graphs on the stand-in driver."""

import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.attention import (
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
    MLAAttention,
)
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from flashgen.cache import Cache
from flashgen.devices.cuda import CudaDevice
from flashgen.errors import ArgumentError
from flashgen.integrations.vllm import planning, register
from flashgen.runtime.arrays.libraries import PyTorch
from flashgen.runtime.arrays.traced import TRACED
from flashgen.runtime.dispatch import Dispatcher
from tests.integrations.test_torch_graphs import Mirror
from tests.integrations.vllm.server import HEADS, PAGE_SIZE, REQUESTS, TOKENS, Server, engine_config
from tests.runtime.exact import assert_close, quantised, sequence
from tests.standin.arrays import capturing, new_stream
from tests.standin.machine import contexts

slow = pytest.mark.slow
STEPS = (30, 3), (9, 1, 20), (1, 4, 1)  # prompts; a chunk, a decode and a prompt; decodes, one of them speculated
SINKS, SLOPES = [2.0, -1.0, 0.5, 3.0], [0.5, 0.25, 0.1, 0.0]


@pytest.fixture(autouse=True)
def _nothing_prepared():
    """No prepared call outlives its test, as the tests use several devices."""
    planning._prepared.clear()


def assert_right(out, sequences, **options):
    """The rows of the padding must be zero."""
    expected = np.concatenate([sequence(*arrays, **{"causal": True} | options)[0] for arrays in sequences])
    assert_close([out.double().numpy()], [np.pad(expected, [(0, len(out) - len(expected)), (0, 0), (0, 0)])])


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (
            {"sinks": torch.nn.Parameter(torch.tensor(SINKS).bfloat16()), "per_layer_sliding_window": 8},
            {"sinks": SINKS, "window": (7, 0)},
        ),
        ({"logits_soft_cap": 1.5, "alibi_slopes": SLOPES}, {"softcap": 1.5, "alibi_slopes": SLOPES}),
        pytest.param({"head_size_v": 24}, {}, marks=slow),
    ],
)
def test_features(layer, reference):
    server = Server(**layer)
    for queries in STEPS:
        assert_right(server.step(*queries), server.sequences(), **reference)


def test_layers_that_share_a_cache_or_a_prepared_call_keep_their_own_values():
    sinks = torch.tensor([SINKS, SINKS[::-1]])
    server = Server(sinks=sinks[0], per_layer_sliding_window=8)
    second = server.add_layer(
        "second", sinks=sinks[1], per_layer_sliding_window=8, kv_sharing_target_layer_name="first"
    )
    second.kv_cache = server.layer.kv_cache
    server.step(20, 3)
    sinks[1] += 1  # as when weights are loaded again
    q, k, v = server.inputs()
    metadata = server.builder.build(0, server.describe(2))
    for name, inputs, own in ("second", (q, k * 0, v * 0), sinks[1]), ("first", (q, k, v), sinks[0]):
        assert_right(server.forward(metadata, inputs, name), server.sequences(), sinks=own.numpy(), window=(7, 0))
    assert len(planning._prepared) == 1


@pytest.mark.parametrize("scales", [(0.02, 0.05), pytest.param(([0.02, 0.1], [0.3, 0.05]), marks=slow)])
def test_an_fp8_cache(scales):
    def stored(rows, scale):
        scale = np.float32(scale).reshape(-1, 1)
        return quantised(rows, scale).astype(float) * scale

    server = Server(engine={"kv_cache_dtype": "fp8"})
    server.layer._k_scale, server.layer._v_scale = map(torch.tensor, scales)
    for queries in STEPS:
        out = server.step(*queries)
        assert_right(out, [(q, stored(k, scales[0]), stored(v, scales[1])) for q, k, v in server.sequences()])


@slow
def test_bf16():
    server = Server(engine={"dtype": "bfloat16"})
    out = server.step(TOKENS)
    assert_close([out.double().numpy()], [sequence(*next(server.sequences()), causal=True)[0]], 2**-6)


@slow
def test_a_query_that_the_model_quantised():
    server = Server(engine={"kv_cache_dtype": "fp8"})
    server.layer._q_scale.fill_(0.25)
    server.schedule(20)
    q, k, v = server.inputs()
    inputs = (q * 4).to(torch.float8_e4m3fn), k, v, None, torch.half
    out = server.forward(server.builder.build(0, server.describe(1)), inputs)
    ((q, k, v),) = server.sequences()
    expected, _ = sequence(quantised(q, 0.25).astype(float) / 4, quantised(k, 1), quantised(v, 1), causal=True)
    assert np.abs(out[:20].numpy() - expected).max() < np.abs(v).max() / 16  # the weights are rounded to e4m3


@slow
@pytest.mark.parametrize(
    ("model", "dtype", "window", "invariant"),
    [
        ("a100", "float16", None, "0"),
        ("a100", "float32", 1100, "0"),
        ("a100", "float16", 1100, "0"),
        ("h100", "float16", 1100, "0"),
        ("h100", "float16", 1100, "1"),
        ("b200", "float16", 1100, "0"),
    ],
)
def test_a_step_may_be_longer_than_stated_and_have_null_blocks(monkeypatch, model, dtype, window, invariant):
    monkeypatch.setenv("FLASHGEN_DEVICE", f"emu:{model}")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    monkeypatch.setattr(planning, "MOST_KEYS", 1024)
    server, context = Server(engine={"max_model_len": 2560, "dtype": dtype}, per_layer_sliding_window=window), 2400
    server.preload(context)
    if window:  # vLLM frees the pages before the window, and names one that may hold anything
        server.table[0, : (context - window + 1) // PAGE_SIZE] = server.table[-1, 0]
    for queries in (40, 5), (1, 1):
        server.schedule(*queries)
        server.seq_lens[2:] = 30  # a request of the padding may keep an old length
        out = server.forward(server.builder.build(0, server.describe(max_query_len=1)), server.inputs())
        assert_right(out, server.sequences(), window=window and (window - 1, 0))


@slow
def test_a_step_that_is_not_causal_has_a_window_on_both_sides():
    server = Server(per_layer_sliding_window=5)
    for queries in STEPS:
        assert_right(server.step(*queries, causal=False), server.sequences(), causal=False, window=(4, 4))


@slow
def test_an_encoder_has_no_cache():
    server = Server(EncoderOnlyAttention, per_layer_sliding_window=5, engine={"kv_cache_dtype": "fp8"})
    assert_right(server.step(30, 1, 7), server.sequences(), causal=False, window=(4, 4))


@slow
def test_cross_attention_writes_the_encoders_rows_once():
    server, sources = Server(CrossAttention), np.int32([40, 17])
    lengths = {"encoder_seq_lens": torch.tensor(sources), "encoder_seq_lens_cpu": sources}
    k, v = (torch.cat([array[r, :rows] for r, rows in enumerate(sources)]) for array in (server.k, server.v))
    for queries, new_rows in ((3, 2), (k, v)), ((1, 1), (None, None)):
        server.schedule(*queries)
        out = server.forward(server.builder.build(0, server.describe(2, **lengths)), (server.inputs()[0], *new_rows))
        keys = [(server.k[r, :rows].numpy(), server.v[r, :rows].numpy()) for r, rows in enumerate(sources)]
        assert_right(out, [(q, *kv) for (q, _, _), kv in zip(server.sequences(), keys, strict=True)], causal=False)


@slow
def test_chunked_local_attention_has_more_requests_than_the_engine(monkeypatch):
    server = Server(ChunkedLocalAttention, attention_chunk_size=PAGE_SIZE)
    server.step(10, 10, 10, 10)
    monkeypatch.delattr(Cache, "build_kernel")
    out = server.step(25, 10, 10, 10)
    ends = [(q[[row]], k, v, len(k) - len(q) + row) for q, k, v in server.sequences() for row in range(len(q))]
    assert_right(out, [(q, *(x[at - at % PAGE_SIZE : at + 1] for x in (k, v))) for q, k, v, at in ends])


@pytest.mark.parametrize("gpu", ["a100", pytest.param("h100", marks=slow), pytest.param("b200", marks=slow)])
def test_under_batch_invariance_a_token_has_the_same_bits_in_any_chunk_and_any_batch(monkeypatch, gpu):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("FLASHGEN_DEVICE", f"emu:{gpu}")
    server, context = Server(engine={"max_model_len": 2560}), 2400
    server.q *= 4  # so that the rows' maxima often change
    server.preload(context)
    whole = server.step(30)
    assert_right(whole, server.sequences())
    server.lengths[0] = context
    parts = [server.step(*queries)[: queries[0]] for queries in ((5, 40), (24, 1, 3), (1,))]
    assert torch.equal(torch.cat(parts), whole[:30])


def test_a_profiling_run_gives_zeros_and_nothing_keeps_the_memory_of_a_step():
    server = Server()
    assert not server.forward(None, server.inputs()).any()
    server.step(3)
    memory = [StorageWeakRef(array.untyped_storage()) for array in (server.step(3), server.layer.kv_cache)]
    server.layer.kv_cache = None  # vLLM drops the cache that it profiled with
    gc.collect()
    assert [storage.expired() for storage in memory] == [True, True]


@pytest.fixture(scope="module")
def stream():
    """A fast path outlives its test, and keeps asking that test's mirror for the current stream."""
    return new_stream()


@pytest.fixture
def gpu(monkeypatch, stream):
    """The stand-in's H100, with a twin there of each tensor. A fast path takes the twin's address too."""
    monkeypatch.delenv("FLASHGEN_DEVICE")
    for name in "describe_tensor", "empty", "gpu", "current_stream":
        monkeypatch.setattr(PyTorch, name, getattr(PyTorch, name))  # so that the mirror is undone
    mirror = Mirror(stream)
    monkeypatch.setattr(torch.Tensor, "twin", lambda tensor: mirror.address(tensor), raising=False)
    monkeypatch.setattr(TRACED[PyTorch], "address", "{}.twin()")

    def upload(server):
        for buffer in server.table, server.offsets, server.seq_lens, server.slots, server.qkv:
            mirror.write(buffer, buffer.numpy())

    return SimpleNamespace(
        stream=stream, upload=upload, write=mirror.write, read=mirror.read, launched=contexts()[0].launched
    )


@pytest.mark.parametrize("dry_runs", [0, 2])
def test_full_graphs_replay_any_step_and_nothing_is_loaded_after_the_warm_up(gpu, monkeypatch, dry_runs):
    server, graphs = Server(engine={"max_model_len": 2048}), {}
    builder = server.builder
    monkeypatch.delattr(Cache, "build_kernel")
    monkeypatch.delattr(CudaDevice, "_load")
    for tokens, longest in (TOKENS, TOKENS), (REQUESTS, 1):  # vLLM's graphs for any batch, and for decodes
        server.schedule(1)
        server.slots.fill_(-1)
        gpu.upload(server)
        dummy = server.describe(max_query_len=longest, max_seq_len=server.length, slot_mapping=server.slots[:tokens])
        metadata = builder.build_for_cudagraph_capture(dummy)
        for _ in range(dry_runs):
            server.forward(metadata, server.inputs(tokens))
            gpu.stream.synchronize()
        with capturing(gpu.stream) as replay:
            graphs[longest] = replay, server.forward(metadata, server.inputs(tokens))
    assert not gpu.stream.pending

    server.lengths[:] = 0
    for queries in (*STEPS, (1, 1, 1), (1,)):
        replay, out = graphs[1 if max(queries) == 1 else TOKENS]
        server.schedule(*queries)
        gpu.upload(server)
        replay()
        assert_right(gpu.read(out), server.sequences())


@pytest.mark.parametrize("layout", KVCacheLayout.__members__)
def test_each_stride_order_is_used_in_place_and_each_step_is_prepared(gpu, monkeypatch, layout):
    server = Server(layout=layout, engine={"max_model_len": 2048})
    gpu.launched.clear()
    for queries in (30, 3), (9, 1, 20), (10, 2, 17):
        server.schedule(*queries)
        gpu.upload(server)
        metadata = server.builder.build(0, server.describe(len(queries)))
        assert_right(gpu.read(server.forward(metadata, server.inputs())), server.sequences())
    assert not [name for name in gpu.launched if "copy" in name]

    monkeypatch.delattr(Dispatcher, "call")  # the next layer takes the prepared call's fast path
    assert_right(gpu.read(server.forward(metadata, (server.inputs()[0], None, None))), server.sequences())


@slow
def test_sinks_may_move_after_the_warm_up(gpu, monkeypatch):
    sinks = torch.nn.Parameter(torch.zeros(HEADS).bfloat16())
    server = Server(sinks=sinks, engine={"max_model_len": 2048})
    server.schedule(3)
    gpu.upload(server)
    metadata = server.builder.build(0, server.describe(1))
    for step in range(4):
        sinks.data = torch.tensor(SINKS).bfloat16() + step  # as a loader or an offloader does
        gpu.write(sinks, sinks.data.view(torch.int16).numpy())
        if step == 3:
            monkeypatch.delattr(Dispatcher, "call")  # the fast path must follow them too
        inputs = (server.inputs()[0], None, None) if step else server.inputs()
        assert_right(gpu.read(server.forward(metadata, inputs)), server.sequences(), sinks=sinks.tolist())


@slow
@torch.inference_mode()
def test_a_speculated_latent_decode_over_an_fp8_cache_is_captured(gpu, monkeypatch):
    dims = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 16, "v_head_dim": 16, "q_lora_rank": None}
    names = {"attention_backend": "FLASHGEN_MLA", "attention_config": {"mla_prefill_backend": "FLASHGEN"}}
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    config, server = (
        engine_config(**names, hf_overrides={"head_dim": 576}, kv_cache_dtype="fp8", speculative_config=speculation),
        Server(),
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.half):
        options = {"kv_b_proj": torch.nn.Identity(), "cache_config": config.cache_config, "prefix": "latent"}
        layer = MLAAttention(HEADS, 576**-0.5, **dims, **options)
        spec = layer.get_kv_cache_config(config).spec
        layer.num_heads *= 2  # under tensor parallelism, Kimi's layer counts the heads of every rank
        builder = layer.attn_backend.get_builder_cls()(spec, ["latent"], config, torch.device("cpu"))
    monkeypatch.delattr(Cache, "build_kernel")
    q, cache = (
        torch.randn(9, HEADS, 576).half(),
        torch.randn(server.table.numel(), PAGE_SIZE, 576).to(torch.float8_e4m3fn),
    )
    gpu.write(q, q.numpy())
    gpu.write(cache, cache.view(torch.uint8).numpy())
    gpu.write(layer._k_scale, np.float32([0.5]))
    server.schedule(3, 3, 3)
    metadata = builder.build_for_cudagraph_capture(server.describe(3, max_seq_len=server.length))
    with capturing(gpu.stream) as replay:
        out, _ = layer.impl.forward_mqa(q, cache, metadata, layer)

    server.lengths[:2] = 70, 17
    server.schedule(3, 2)
    gpu.upload(server)
    replay()
    keys = cache.float()[server.table.long()].flatten(1, 2).unsqueeze(2).numpy() * 0.5
    pairs = (q[:3].numpy(), keys[0, :73]), (q[3:5].numpy(), keys[1, :19])
    assert_right(gpu.read(out), [(rows, k, k[..., :512]) for rows, k in pairs])


def why_not(name="FLASHGEN", capability=(8, 0), **changes):
    load_general_plugins()
    flags = dict.fromkeys(("use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"), False)
    usual = {"head_size": 64, "dtype": torch.half, "kv_cache_dtype": "auto", "block_size": 16, "attn_type": "decoder"}
    options = {**flags, **usual, **changes, "device_capability": DeviceCapability(*capability)}
    return "; ".join(AttentionBackendEnum[name].get_class().validate_configuration(**options))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_mla": True, "head_size": 576}, "attention_backend='FLASHGEN_MLA'"),
        ({"name": "FLASHGEN_MLA"}, "any other takes 'FLASHGEN'"),
        ({"name": "FLASHGEN_MLA", "use_mla": True, "use_sparse": True}, "sparse not supported"),
        ({"name": "FLASHGEN_MLA", "use_mla": True, "use_batch_invariant": True}, "batch invariance"),
        ({"name": "FLASHGEN_MLA", "use_mla": True, "use_pcp": True}, "PCP"),
        ({"use_dcp": True}, "DCP"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_rswa": True}, "R-SWA"),
        ({"capability": (7, 0)}, "compute capability"),
        ({"head_size": 576}, "head_size"),
        ({"head_size": 20}, "a multiple of 8"),
        ({"head_size": 24, "kv_cache_dtype": "fp8"}, "a multiple of 16"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "use one of auto, float16, fp8, fp8_e4m3"),
        ({"kv_cache_dtype": "bfloat16"}, "bfloat16 under a float16 model"),
        ({"kv_cache_dtype": "fp8", "dtype": torch.float32}, "fp8 under a float32 model"),
    ],
)
def test_vllm_is_told_what_is_not_served(changes, reason):
    assert not why_not() and reason in why_not(**changes)


def test_what_vllm_does_not_ask_about_is_refused():
    with pytest.raises(ArgumentError, match="has dual_chunk_attention_config"):
        Server(dual_chunk_attention_config={})
    with pytest.raises(ArgumentError, match="head size is 20"):
        Server(head_size_v=20).step(1)
    with pytest.raises(ArgumentError, match="causal in some requests"):
        Server().step(1, causal=torch.ones(1, dtype=torch.int32))
    with pytest.raises(ArgumentError, match="latent attention has sinks"):
        AttentionBackendEnum.FLASHGEN_MLA.get_class().get_impl_cls()(sinks=torch.zeros(HEADS))
    server = Server()
    with pytest.raises(ArgumentError, match="does not quantise its output"):
        server.layer.impl.forward(server.layer, *[None] * 6, output_scale=torch.ones(()))
    server.layer.doc_range_segments = True
    with pytest.raises(ArgumentError, match="see ahead"):
        server.step(1)


def test_registering_twice_changes_nothing():
    load_general_plugins()
    member = AttentionBackendEnum.FLASHGEN
    register()
    assert pickle.loads(pickle.dumps(member)) is member is AttentionBackendEnum.FLASHGEN


@slow
def test_the_command_line_takes_the_names():
    words = ["--attention-backend", "FLASHGEN_MLA", "--attention-config.mla_prefill_backend=FLASHGEN"]
    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
    assert (parsed.attention_backend, parsed.attention_config.mla_prefill_backend.name) == ("FLASHGEN_MLA", "FLASHGEN")
