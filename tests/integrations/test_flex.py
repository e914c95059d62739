"""The FlexAttention drop-in, beside PyTorch's own and beside the functions applied to every score in float64."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

from flashgen.errors import ArgumentError
from flashgen.integrations import flex
from tests.integrations.flex_reference import dense_attention
from tests.integrations.test_sdpa import randn, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
slow = pytest.mark.slow

LENGTH, BLOCK = 40, 16
DOCUMENTS = torch.tensor([[0] * 33 + [1] * 7, [0] * 5 + [1] * 35])
TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def same_document(b, h, q_idx, kv_idx):
    return DOCUMENTS[b, q_idx] == DOCUMENTS[b, kv_idx]


MASK = flex.and_masks(causal, same_document)


def relative(table):
    return lambda score, b, h, q_idx, kv_idx: score + table[h, (q_idx - kv_idx) // 4 % 5]


def inputs(kv_batch=2):
    return randn((2, 2, LENGTH, 16), *[(kv_batch, 1, LENGTH, 16)] * 2, (2, 5))


def blocks(module=flex, **options):
    return module.create_block_mask(MASK, 2, None, LENGTH, LENGTH, "cpu", **{"BLOCK_SIZE": BLOCK} | options)


def listed(counts, indices):
    rows = zip(counts.flatten(), indices.flatten(0, -2), strict=True)
    return [sorted(row[:count].tolist()) for count, row in rows]


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_signatures_are_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (flex, pytorch))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("size", [BLOCK, (32, 16), 128])
def test_the_block_mask_is_pytorchs(size):
    ours, theirs = (blocks(module, BLOCK_SIZE=size) for module in (flex, pytorch))
    assert type(ours) is type(theirs) and ours.mask_mod is MASK
    assert (ours.shape, ours.BLOCK_SIZE, ours.sparsity()) == (theirs.shape, theirs.BLOCK_SIZE, theirs.sparsity())
    for kind in "kv", "full_kv", "q", "full_q":
        fields = f"{kind}_num_blocks", f"{kind}_indices"
        assert listed(*(getattr(ours, f) for f in fields)) == listed(*(getattr(theirs, f) for f in fields))


def test_full_blocks_can_be_listed_as_partial():
    merged = blocks(separate_full_blocks=False)
    assert merged.full_kv_indices is None and torch.equal(merged.to_dense(), blocks().to_dense())


@pytest.mark.parametrize(("module", "kv_batch"), [(flex, 2), (pytorch, 1)])
def test_the_output_the_lse_and_their_gradients(module, kv_batch):
    def ours(q, k, v, table):
        request = flex.AuxRequest(lse=True)
        out, aux = flex.flex_attention(q, k, v, relative(table), blocks(module), 0.3, True, return_aux=request)
        assert aux.max_scores is None
        return torch.cat([out, aux.lse[..., None]], -1)

    def exact(q, k, v, table):
        out, lse = dense_attention(q.double(), k.double(), v.double(), relative(table), MASK, 0.3)
        return torch.cat([out, lse[..., None]], -1).float()

    tensors = inputs(kv_batch)
    torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(exact, tensors), **TOLERANCE)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)], ids=["bshd", "sbhd"])
def test_each_form_of_result_and_the_layout_of_the_query(order):
    q, k, v, table = inputs()
    q = torch.empty_permuted(q.shape, order).copy_(q)
    arguments = q, k, v, relative(table), blocks(), None, True
    out, lse = flex.flex_attention(*arguments, True, {"BLOCK_M": 64})
    assert out.stride() == q.stride() and torch.equal(flex.flex_attention(*arguments), out)
    assert flex.flex_attention(*arguments, return_aux=flex.AuxRequest())[1] == (None, None)
    torch.testing.assert_close((out, lse), dense_attention(q, k, v, relative(table), MASK), **TOLERANCE)


@slow
@pytest.mark.parametrize("queries", [1, 7])
def test_it_agrees_with_pytorchs_and_queries_count_from_0(queries):
    q, k, v, table = inputs()
    offset = torch.tensor(20)

    def decoding(b, h, q_idx, kv_idx):
        return q_idx + offset >= kv_idx

    mask = flex.create_block_mask(decoding, None, None, queries, LENGTH, "cpu")
    arguments = q[:, :, :queries], k, v, relative(table), mask, None, True
    torch.testing.assert_close(flex.flex_attention(*arguments), pytorch.flex_attention(*arguments), **TOLERANCE)


@slow
def test_lists_made_by_hand_hide_the_blocks_that_they_leave_out():
    q, k, v, _ = inputs()
    lists = torch.ones(1, 1, 3, dtype=torch.int32), torch.arange(3, dtype=torch.int32).view(1, 1, 3, 1)
    mask = flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=BLOCK, seq_lengths=(LENGTH, LENGTH), compute_q_blocks=False)
    expected, _ = dense_attention(q, k, v, None, lambda b, h, q_idx, kv_idx: q_idx // BLOCK == kv_idx // BLOCK)
    torch.testing.assert_close(flex.flex_attention(q, k, v, block_mask=mask, enable_gqa=True), expected, **TOLERANCE)


@slow
@pytest.mark.parametrize("builds", [False, True])
def test_code_that_compiles_the_functions_still_works(builds):
    def step(q, k, v, table):
        return flex.flex_attention(q, k, v, relative(table), blocks() if builds else mask, enable_gqa=True)

    tensors, mask = inputs(), blocks()
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, tensors), with_gradients(step, tensors), **TOLERANCE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"return_aux": flex.AuxRequest(max_scores=True)}, "max_scores is not served"),
        ({"return_aux": flex.AuxRequest(), "return_lse": True}, "both given"),
        ({"return_aux": True}, "pass an AuxRequest"),
        ({"query": torch.ones(2, 4, 5, 16)}, "pass enable_gqa=True"),
        ({"query": torch.ones(2, 3, 5, 16), "enable_gqa": True}, "heads"),
        ({"query": torch.ones(3, 2, 5, 16)}, "query's batch or 1"),
        ({"query": torch.ones(2, 5, 16)}, r"each must be \(batch, heads, length, dim\)"),
        ({"query": torch.ones(2, 2, 5, 16).double()}, "float64"),
        ({"block_mask": blocks(pytorch)}, "block_mask"),
        ({"block_mask": torch.ones(5, 5)}, "block_mask"),
        ({"score_mod": causal}, "score_mod"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ArgumentError, match=message):
        flex.flex_attention(**dict.fromkeys(("query", "key", "value"), torch.ones(2, 2, 5, 16)) | change)
