"""The kernel that writes new rows of K and V into a cache. It is in the same binary as the copy."""

from collections.abc import Mapping, Sequence

from flashgen.arithmetic import minimum
from flashgen.kernels.copy import DTYPE_CODES, NO_ARRAY, NamedView, View, array_field, chunks_in, plan_chunks
from flashgen.launch import Launch

APPEND_TENSORS = "k", "v", "new_k", "new_v"
_TARGETS, _SOURCES = ("k", "v", "rotated_q"), ("new_k", "new_v", "q")
_DESCALES, _TABLES = ("k_descale", "v_descale"), ("rotary_cos", "rotary_sin")
_INDICES = "slots", "seqused_k", "block_table", "rotary_seqlens"


def plan_append(
    arrays: Mapping[str, NamedView],
    capacity: int,
    descale_factors: Sequence[float] = (1.0, 1.0),
    interleaved: bool = False,
    q_advances: bool = False,
) -> Launch:
    """Returns the launch that copies "new_k" and "new_v" into the caches "k" and "v", and quantises them if need be.

    Args:
        arrays: those four, and either "slots" or "seqused_k", with any "block_table" and descales. With "rotary_cos"
            and "rotary_sin", K is rotated on its way, and so is "q" on its way to "rotated_q".
        capacity: the rows of one sequence or, with slots, of the whole cache.
        descale_factors: the descales of K and V, where those are not arrays.
        q_advances: whether each query has a position of its own. Otherwise all have that of the first new token.
    """
    targets, sources, descales, tables, indices = (
        [arrays.get(name, NO_ARRAY) for name in names] for names in (_TARGETS, _SOURCES, _DESCALES, _TABLES, _INDICES)
    )
    slots, _, table, positions = indices
    ends = [0]
    for source, target in zip(sources, targets, strict=True):
        ends.append(ends[-1] + chunks_in((*source.view.shape[:-1], target.view.shape[-1])))
    pages, page_size = targets[0].view.shape[:2]

    strides = {
        "target_stride": [step for target in targets for step in target.view.strides],
        "source_stride": [step for source in sources for step in source.view.strides],
        "descale_stride": [step for one in descales for step in (one.view.strides[2], 0, one.view.strides[3], 0)],
        **{
            f"{name}_stride": [0, one.view.strides[2], 0, one.view.strides[3]]
            for name, one in zip(("cos", "sin"), tables, strict=True)
        },
        "slots_stride": [slots.view.strides[3]],
        "block_table_stride": [table.view.strides[2]],
        "rotary_seqlens_stride": [positions.view.strides[3]],
    }
    integers = {
        "target_dtype": [DTYPE_CODES[target.dtype] for target in targets],
        "source_dtype": [DTYPE_CODES[source.dtype] for source in sources],
        "rotary_dtype": [DTYPE_CODES[tables[0].dtype]],
        "chunks_end": ends[1:],
        "rows": [source.view.shape[1] for source in sources],
        "heads": [source.view.shape[2] for source in sources],
        "target_width": [target.view.shape[3] for target in targets],
        "source_width": [source.view.shape[3] for source in sources],
        "capacity": [capacity],
        "pages": [pages],
        "page_size": [minimum(page_size, capacity)],
        "slots_are_64_bit": [int(slots.dtype == "int64")],
        "rotary_seqlens_are_64_bit": [int(positions.dtype == "int64")],
        "rotary_dim": [2 * tables[0].view.shape[3]],
        "rotary_rows": [tables[0].view.shape[2]],
        "rotary_interleaved": [int(interleaved)],
        "q_advances": [int(q_advances)],
    }
    scalars = (
        *(scalar for name, values in strides.items() for scalar in array_field(name, "q", values)),
        *array_field("descale_factor", "f", descale_factors),
        *(scalar for name, values in integers.items() for scalar in array_field(name, "i", values)),
    )
    return plan_chunks("append_kv", ends[-1], (*targets, *sources, *descales, *tables, *indices), scalars)


def plan_plain_append(views: Mapping[str, View], dtype: str, capacity: int, table_stride: int) -> Launch:
    """Returns the launch for rows that have the cache's dtype. With a null block table, sequence b has only page b."""
    indices = NO_ARRAY.view._replace(strides=(0, 0, table_stride, 0))
    arrays = {name: NamedView(name, indices, "int32") for name in ("seqused_k", "block_table")}
    return plan_append(arrays | {name: NamedView(name, views[name], dtype) for name in APPEND_TENSORS}, capacity)
