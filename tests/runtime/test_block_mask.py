"""`flashgen.block_mask`: its lists, its check, and what it refuses."""

import numpy as np
import pytest

import flashgen
from flashgen.checking.block_masks import check_builder
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, KernelError
from flashgen.kernels.block_mask import LISTS, BlockGrid, builder_source, plan_builder
from flashgen.runtime import block_mask as module
from flashgen.runtime.block_mask import BlockMask, block_mask
from flashgen.spec.tracer import captured, trace
from tests.kernels.block_masks import evaluate, tile_classes
from tests.kernels.plain import assert_close, normal, plain_attention
from tests.spec.user_functions import masks
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, upload, using

DEVICE = "emu:a100"
FUNCTIONS = masks(length=200)


def listed(counts, indices):
    return [sorted(row[:count]) for count, row in zip(counts.ravel(), indices.reshape(counts.size, -1), strict=True)]


def test_the_lists_are_those_of_the_function_and_broadcast_over_an_axis_that_it_does_not_read():
    document = FUNCTIONS["document"]
    mask = block_mask(document, 2, 5, 152, 200, block_size=(8, 12), device=DEVICE)
    assert (mask.BLOCK_SIZE, mask.seq_lengths, mask.mask_mod) == ((8, 12), (152, 200), document)
    assert mask.kv_indices.shape == (2, 1, 19, 17) and mask.q_indices.shape == (2, 1, 17, 19)
    assert repr(mask) == "<BlockMask (2, 1, 152, 200) in blocks of 8 x 12>"
    classes = tile_classes(evaluate(document, 2, 1, 152, 200), 8, 12)
    for prefix, exact in {"kv": classes == 1, "full_kv": classes == 2}.items():
        for name, rows in (prefix, exact), (prefix.replace("kv", "q"), exact.swapaxes(2, 3)):
            found = listed(getattr(mask, f"{name}_num_blocks"), getattr(mask, f"{name}_indices"))
            assert found == [list(np.flatnonzero(row)) for row in rows.reshape(-1, rows.shape[-1])]
            assert exact.any()


def test_new_values_are_read_and_compile_nothing(monkeypatch):
    def window(width):
        return block_mask(lambda b, h, q, kv: abs(q - kv) < width, None, None, 512, 512, device=DEVICE)

    assert window(1.5).kv_num_blocks.tolist() == [[[2, 3, 3, 2]]]
    monkeypatch.setattr(module, "builder_source", None)
    assert window(0.5).kv_num_blocks.tolist() == [[[1, 1, 1, 1]]]
    empty = block_mask(lambda b, h, q, kv: abs(q - kv) < 0.5, 1, 1, 0, 200, device=DEVICE)
    assert empty.kv_indices.shape == (1, 1, 0, 2) and empty.q_num_blocks.tolist() == [[[0, 0]]]


@pytest.mark.slow
def test_a_call_takes_a_built_mask_and_a_hand_made_one():
    (q, k, v), document = normal(150, 200, batch=2, head_dim=16), FUNCTIONS["document"]
    built = block_mask(document, 2, None, 150, 200, block_size=48, device=DEVICE)
    exact = plain_attention(q, k, v, mask=evaluate(document, 2, 1, 150, 200))
    assert_close(flashgen.attention(q, k, v, block_mask=built, device=DEVICE, return_lse=True), exact)

    counts, indices = np.ones((1, 1, 2), np.int32), np.array([[[[1], [0]]]], np.int32)
    crossed = BlockMask(counts, indices, seq_lengths=(150, 200), block_size=100)
    exact = plain_attention(q, k, v, mask=(np.arange(150)[:, None] < 100) != (np.arange(200) < 100))
    assert_close(flashgen.attention(q, k, v, block_mask=crossed, device=DEVICE, return_lse=True), exact)


@pytest.mark.slow
def test_the_lists_equal_those_that_pytorch_builds():
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import create_block_mask

    document = masks(torch, length=200)["document"]
    theirs = create_block_mask(document, 2, None, 150, 200, device="cpu", BLOCK_SIZE=(16, 24))
    ours = block_mask(document, 2, None, 150, 200, block_size=(16, 24), device=DEVICE)
    for name in LISTS:
        assert torch.equal(getattr(ours, name), getattr(theirs, name))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "cupy"])
@on_standin()
def test_building_a_mask_and_using_it_replay_in_a_graph_on_new_values(library):
    kind, arrays = install_doubles()[library], normal(40, 40, head_dim=16)
    with using(new_stream()) as stream:
        *on_gpu, ids = upload(kind, [*arrays, np.zeros(40, np.int32)])

        def same_document(b, h, q_idx, kv_idx):
            return captured(ids)[q_idx] == captured(ids)[kv_idx]

        def attend():
            mask = block_mask(same_document, None, None, 40, 40, block_size=8)
            assert type(mask.kv_indices) is kind
            return mask, [
                flashgen.attention(*on_gpu, return_lse=True, **{name: value})
                for name, value in (("block_mask", mask), ("mask_mod", same_document))
            ]

        attend()
        with capturing(stream) as replay:
            _mask, results = attend()
        for values in np.arange(40, dtype=np.int32) // [[11], [16]]:
            ids.assign(values.astype(np.int32))
            replay()
            for result in results:
                assert_close([x.read() for x in result], plain_attention(*arrays, mask=values[:, None] == values))


def test_the_memory_grows_with_the_blocks():
    function, _ = trace(FUNCTIONS["causal"], "mask")
    assert plan_builder(function, BlockGrid(1, 1, 2**20, 2**20, 128, 128), {}, {}, {}).scratch_bytes == 2**26


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("truth.any ? PARTIAL : EMPTY", "truth.any ? FULL : EMPTY", "is full, not"),
        pytest.param("is_whole ? FULL : PARTIAL", "FULL", "is full, not partial", marks=pytest.mark.slow),
        pytest.param("total + i - before", "i", "wrong result", marks=pytest.mark.slow),
    ],
)
def test_a_builder_with_a_planted_fault_is_never_used(right, wrong, message, monkeypatch, tmp_path):
    def faulty(function):
        assert right in builder_source(function)
        return builder_source(function).replace(right, wrong)

    monkeypatch.setenv("FLASHGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(module, "builder_source", faulty)
    with pytest.raises(KernelError, match=f"failed their check.*{message}"):
        block_mask(FUNCTIONS["causal"], 1, 1, 64, 64, device=DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_builder_of_each_kind_of_function_passes_its_check(name):
    (function, _), device = trace(FUNCTIONS[name], "mask"), open_device(DEVICE)
    assert max(map(len, (source := builder_source(function)).splitlines())) <= 120
    assert check_builder(device, compile_source(source, device.gpu.target), function) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask_mod": None}, "must be a function"),
        ({"seqlen_q": -1}, "seqlen_q is -1: it must be from 0"),
        ({"seqlen_k": 2**40}, "seqlen_k is .*: it must be from 0"),
        ({"batch": 1.5}, "batch"),
        ({"block_size": 0}, "block_size is 0: it must be from 1"),
        ({"block_size": (1, 2, 3)}, "pass one number, or those of the queries and of the keys"),
        ({"seqlen_q": 2**24, "seqlen_k": 2**24, "block_size": 1}, "raise block_size"),
        ({"like": "cuda"}, "like is a str, not an array"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    usual = {"mask_mod": FUNCTIONS["causal"], "batch": 1, "heads": 1, "seqlen_q": 8, "seqlen_k": 8}
    with pytest.raises(ArgumentError, match=message):
        block_mask(**usual | changes, device=DEVICE)
