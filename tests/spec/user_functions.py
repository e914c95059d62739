"""One score or mask function of each kind that people write, for NumPy or for PyTorch.

They can be traced, or called on index arrays that broadcast, as `on_grid` does. Their tables are seeded, and cover
`batch` sequences of `length` queries and keys.
"""

import math

import numpy as np


def _array(xp, values, dtype=None):
    values = np.asarray(values, dtype)
    return values if xp is np else xp.from_numpy(values.copy())


def _cast(x, dtype, xp):
    return x.astype(dtype) if xp is np else x.to(getattr(xp, dtype))


def masks(xp=np, batch=2, heads=2, length=64):
    """Returns mask functions by name."""
    random = np.random.default_rng(0)
    tiles = -(-length // 8)
    prefix = _array(xp, random.integers(1, length // 2 + 2, batch), np.int32)
    ends = np.sort(random.integers(1, length + 1, (batch, 3)), axis=1)
    ids = (np.arange(length) >= ends[:, :, None]).sum(axis=1)
    documents, flat_documents = _array(xp, ids, np.int64), _array(xp, ids[0], np.int32)
    starts = _array(xp, [0, *ends[0]], np.int64)
    is_global = _array(xp, random.random(length) < 0.05)
    ancestors = _array(xp, np.tril(random.random((8, 8)) < 0.5) | np.eye(8, dtype=bool))
    tile_sizes = _array(xp, random.integers(1, 9, tiles), np.uint8)
    chosen = _array(xp, random.integers(0, tiles, (batch, heads, tiles, 3)), np.int32)
    padding = _array(xp, np.arange(length) < ends[:, -1:])
    offset = _array(xp, 3, np.int64)
    window, width = max(length // 5, 1), 6

    def causal(b, h, q_idx, kv_idx):
        return q_idx >= kv_idx

    def sliding_window(b, h, q_idx, kv_idx):
        return causal(b, h, q_idx, kv_idx) & (q_idx - kv_idx <= window)

    def prefix_lm(b, h, q_idx, kv_idx):
        return (kv_idx < prefix[b]) | causal(b, h, q_idx, kv_idx)

    def document(b, h, q_idx, kv_idx):
        return (documents[b, q_idx] == documents[b, kv_idx]) & (q_idx >= kv_idx)

    def document_prefix(b, h, q_idx, kv_idx):
        q, kv = q_idx - starts[flat_documents[q_idx]], kv_idx - starts[flat_documents[kv_idx]]
        return (flat_documents[q_idx] == flat_documents[kv_idx]) & ((kv < 3) | (q >= kv))

    def block_diffusion(b, h, q_idx, kv_idx):
        half = max(length // 2, 1)
        q_block, kv_block, is_clean = q_idx % half // 3, kv_idx % half // 3, kv_idx >= half
        return ((q_block == kv_block) & ((q_idx >= half) == is_clean)) | ((q_block > kv_block) & is_clean)

    def dilated(b, h, q_idx, kv_idx):
        return (abs(q_idx - kv_idx) <= 2 * window) & ((q_idx - kv_idx) % (h + 2) == 0)

    def stripes(b, h, q_idx, kv_idx):
        """Truncating either operation gives another mask above the diagonal."""
        return ((q_idx - kv_idx) // 5 % 3 != 1) & ~((kv_idx - q_idx) % 7 == 2)

    def neighbourhood(b, h, q_idx, kv_idx):
        y, x = xp.clip(q_idx // width, 1, max(length // width - 2, 1)), xp.clip(q_idx % width, 1, width - 2)
        return (abs(y - kv_idx // width) <= 1) & (abs(x - kv_idx % width) <= 1)

    def morton(b, h, q_idx, kv_idx):
        def even_bits(code):
            code = code & 0x5555
            for shift, keep in (1, 0x3333), (2, 0x0F0F), (4, 0x00FF):
                code = (code ^ (code >> shift)) & keep
            return code

        return (abs(even_bits(q_idx) - even_bits(kv_idx)) <= 2) & (
            abs(even_bits(q_idx >> 1) - even_bits(kv_idx >> 1)) < 2
        )

    def global_window(b, h, q_idx, kv_idx):
        return (abs(q_idx - kv_idx) <= 4) | is_global[q_idx] | is_global[kv_idx]

    def tree(b, h, q_idx, kv_idx):
        """The last 8 tokens are a tree of guesses, indexed from the end."""
        q, kv = xp.clip(q_idx - length, -8, -1), xp.clip(kv_idx - length, -8, -1)
        return xp.where((q_idx >= length - 8) & (kv_idx >= length - 8), ancestors[q, kv], q_idx >= kv_idx)

    def tile_padding(b, h, q_idx, kv_idx):
        return kv_idx % 8 < tile_sizes[kv_idx // 8]

    def top_tiles(b, h, q_idx, kv_idx):
        return (chosen[b, h, q_idx // 8] == (kv_idx // 8)[..., None]).any(-1)

    def padded_decoder(b, h, q_idx, kv_idx):
        return xp.ones_like(q_idx, dtype=xp.bool) & (q_idx + offset >= kv_idx) & padding[b, kv_idx]

    def hashed(b, h, q_idx, kv_idx):
        """Its products pass 32 bits."""
        mixed = _cast(q_idx, "int64", xp) * 1_000_000_007 + _cast(kv_idx, "int64", xp) * 998_244_353
        return ((mixed ^ (mixed >> 17)) % 11 < 6) | (q_idx == kv_idx)

    def cone(b, h, q_idx, kv_idx):
        return _cast(kv_idx, "float32", xp) <= _cast(q_idx, "float32", xp) / 3 * 2 + 0.5

    functions = causal, sliding_window, prefix_lm, document, document_prefix, block_diffusion, dilated, stripes
    functions += neighbourhood, morton, global_window, tree, tile_padding, top_tiles, padded_decoder, hashed, cone
    return {function.__name__: function for function in functions}


def score_mods(xp=np, batch=2, heads=2, length=64, learned=False):
    """Returns score functions by name. If `learned`, PyTorch's float tables need gradients."""
    random = np.random.default_rng(1)

    def floats(*shape):
        table = _array(xp, random.normal(0, 0.5, shape), np.float32)
        return table.requires_grad_() if learned else table

    slopes, relative, buckets, spatial = floats(heads), floats(heads, 2 * length), floats(8, heads), floats(heads, 5)
    edge_weights, dense = floats(heads, 2, 4), floats(batch, heads, length, length)
    gates, temperature = floats(length), floats()
    q_rope, k_rope = floats(batch, heads, length, 4), floats(batch, 1, length, 4)
    hops = _array(xp, random.integers(-1, 7, (batch, length, length)), np.int8)
    edges = _array(xp, random.integers(0, 4, (batch, length, length, 2)), np.int64)
    cap = 2.5

    def alibi(score, b, h, q_idx, kv_idx):
        return score + xp.exp2(-(h + 1) * 8.0 / heads) * (kv_idx - q_idx)

    def alibi_table(score, b, h, q_idx, kv_idx):
        return score - slopes[h] * abs(q_idx - kv_idx) / 8

    def softcap(score, b, h, q_idx, kv_idx):
        return cap * xp.tanh(score / cap)

    def activation(score, b, h, q_idx, kv_idx):
        if xp is np:
            return np.log(np.maximum(score / (1 + np.exp(-score)), 0) + 1)
        return xp.log(xp.nn.functional.gelu(score) * xp.sigmoid(score) + 1)

    def relative_bias(score, b, h, q_idx, kv_idx):
        """A key after its query has a negative index."""
        return score + relative[h, q_idx - kv_idx]

    def bucketed_bias(score, b, h, q_idx, kv_idx):
        distance = abs(q_idx - kv_idx)
        far = 3 + _cast(xp.log((distance + 0.5) / 3) / math.log(40 / 3) * 5, "int64", xp)
        return score + buckets[xp.where(distance < 3, distance, xp.clip(far, 0, 7)), h]

    def graph_spatial(score, b, h, q_idx, kv_idx):
        distance = _cast(hops[b, q_idx, kv_idx], "int64", xp)
        return xp.where((distance >= 0) | (q_idx == kv_idx), score + spatial[h, xp.clip(distance, 0, 4)], -math.inf)

    def graph_edges(score, b, h, q_idx, kv_idx):
        distance, total = hops[b, q_idx, kv_idx], 0.0
        for step in range(2):
            total = total + xp.where(step < distance, edge_weights[h, step, edges[b, q_idx, kv_idx, step]], 0.0)
        return score + total / xp.clip(distance, 1, 2)

    def dense_bias(score, b, h, q_idx, kv_idx):
        return score + dense[b, h, q_idx, kv_idx]

    def forgetting(score, b, h, q_idx, kv_idx):
        """It reads one array twice, and another that has no axes."""
        return score + score * temperature + gates[q_idx] - gates[kv_idx] ** 2

    def rope(score, b, h, q_idx, kv_idx):
        return score + (q_rope[b, h, q_idx] * k_rope[b, h // heads, kv_idx]).sum(-1) * 0.5

    def root(score, b, h, q_idx, kv_idx):
        """Its unchosen side is NaN."""
        return xp.where(score > 0.25, xp.sqrt(score), score + 0.25)

    functions = alibi, alibi_table, softcap, activation, relative_bias, bucketed_bias, graph_spatial, graph_edges
    return {function.__name__: function for function in (*functions, dense_bias, forgetting, rope, root)}


def grid(batch, heads, queries, keys, xp=np):
    """Returns b, h, q_idx and kv_idx, which broadcast to (batch, heads, queries, keys)."""
    return [_array(xp, index) for index in np.ix_(*map(np.arange, (batch, heads, queries, keys)))]


def on_grid(function, shape, scores=None, xp=np):
    """Returns a mask function's value at every score of this shape, or a score function's at these scores."""
    with np.errstate(all="ignore"):
        result = function(*([] if scores is None else [scores]), *grid(*shape, xp=xp))
    return xp.broadcast_to(result, shape)
