"""flash-attn 2's rule for a result: its error is within a small multiple of plain attention's in the same dtype."""

import torch


def plain(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, softmax_scale=None):
    """The output and the LSE of (batch, seqlen, heads, dim) tensors, in their own dtype, with the scale put on K."""
    k, v = (tensor.repeat_interleave(q.shape[2] // tensor.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k * (softmax_scale or q.shape[-1] ** -0.5))
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[..., None, None] * ahead.abs()).to(q.dtype)
    left, right = (queries + keys if side < 0 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    empty = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden & ~empty, -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).masked_fill(empty, 0), v)
    return out, scores.logsumexp(-1).masked_fill(empty[:, 0], torch.inf)


def assert_passes(function, tensors, reference=lambda *tensors, **options: plain(*tensors, **options)[0], **options):
    """Twice the plain error for the output and three times for each gradient, as in that project's general tests."""
    dtype = tensors[0].dtype
    dout = torch.randn_like(tensors[0])

    def results(function, precision):
        leaves = [tensor.detach().to(precision).requires_grad_() for tensor in tensors]
        out = function(*leaves, **options)
        return [result.to(dtype).float() for result in (out, *torch.autograd.grad(out, leaves, dout.to(precision)))]

    ours, low, exact = results(function, dtype), results(reference, dtype), results(reference, torch.float32)
    slack = 1e-5 if options.get("causal") else 0
    for name, factor, our, plain_result, right in zip(
        ("out", "dq", "dk", "dv"), (2, 3, 3, 3), ours, low, exact, strict=True
    ):
        assert (our - right).abs().max() <= factor * (plain_result - right).abs().max() + slack, name
