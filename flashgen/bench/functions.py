"""The score and mask functions of the flex suite, as a user of FlexAttention would write them."""

import math
from typing import Any

import numpy as np

DOCUMENTS = 12
WINDOW = 1024
NEIGHBOURHOOD = 13  # the side of the square of pixels that each pixel sees


def causal(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return q_idx >= kv_idx


def cases(heads: int, length: int) -> dict[str, dict[str, Any]]:
    """Returns each case's `mask_mod` and any `score_mod`. The length is a square, since one case is an image."""
    ends = np.sort(np.random.default_rng(0).integers(1, length, DOCUMENTS - 1))
    documents = np.searchsorted(ends, np.arange(length), side="right").astype(np.int32)
    prefix_length, side, reach = length // 4, math.isqrt(length), NEIGHBOURHOOD // 2
    slopes = np.exp2(-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)

    def document(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (documents[q_idx] == documents[kv_idx]) & (q_idx >= kv_idx)

    def prefix(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx < prefix_length) | (q_idx >= kv_idx)

    def window(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (q_idx >= kv_idx) & (q_idx - kv_idx < WINDOW)

    def neighbourhood(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        """The square moves inwards at the image's edges, as in NATTEN."""
        y, x = (np.clip(place, reach, side - 1 - reach) for place in (q_idx // side, q_idx % side))
        return (abs(y - kv_idx // side) <= reach) & (abs(x - kv_idx % side) <= reach)

    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score + slopes[h] * (kv_idx - q_idx)

    masks = {mask.__name__: {"mask_mod": mask} for mask in (document, prefix, window, neighbourhood)}
    return masks | {"ALiBi": {"mask_mod": causal, "score_mod": alibi}}
