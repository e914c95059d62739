"""The back end FLASHGEN. Each layer scatters its new rows with `append_kv`, and attends with `attention_varlen`."""

import dataclasses
import warnings
from typing import Any, ClassVar

import torch
import vllm
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from flashgen.api import append_kv
from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.integrations.common import Tensor
from flashgen.integrations.vllm.planning import (
    KernelCall,
    PackedCall,
    StepLimits,
    device_name_of,
    invariant_kernel,
    warm_up,
)
from flashgen.problem import MAX_VALUE_DIM, Problem

__all__ = ["FlashgenBackend"]

TESTED_VERSION = "0.36"
FP8_CACHES = "fp8", "fp8_e4m3"
_ENCODERS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY
_ANOTHER = "use another attention back end"

if not vllm.__version__.startswith(f"{TESTED_VERSION}."):
    _message = f"flashgen's back end was tested with vLLM {TESTED_VERSION}, and this is {vllm.__version__}"
    warnings.warn(f'{_message}: if it fails, pip install "flashgen[vllm]"', FlashgenWarning, stacklevel=1)


class CommonBackend(AttentionBackend):
    """The precisions and the GPUs of both back ends."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.to_int() >= 75)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, block_size: Any, use_mla: bool, *rest: Any
    ) -> str | None:
        if use_mla != cls.is_mla():
            return "latent attention takes attention_backend='FLASHGEN_MLA', and any other takes 'FLASHGEN'"
        return _why_unserved(dtype, kv_cache_dtype, head_size)


def _why_unserved(dtype: torch.dtype, kv_cache_dtype: str | None, *head_sizes: int) -> str | None:
    """A kernel reads rows in pieces of 16 bytes. With other rows, each call would copy the whole cache."""
    model = str(dtype).removeprefix("torch.")
    caches = (None, "auto", model) if dtype == torch.float32 else (None, "auto", model, *FP8_CACHES)
    if kv_cache_dtype not in caches:
        return f"kv_cache_dtype is {kv_cache_dtype} under a {model} model: use one of {', '.join(map(str, caches[1:]))}"
    multiple = 16 if kv_cache_dtype in FP8_CACHES else 8
    for size in head_sizes:
        if size % multiple:
            return f"the head size is {size}, and this cache needs a multiple of {multiple}: {_ANOTHER}"
    return None


class FlashgenBackend(CommonBackend):
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return "FLASHGEN"

    @staticmethod
    def get_impl_cls() -> type["FlashgenImpl"]:
        return FlashgenImpl

    @staticmethod
    def get_builder_cls() -> type["FlashgenMetadataBuilder"]:
        return FlashgenMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_VALUE_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return all(size <= MAX_VALUE_DIM and size % 8 == 0 for size in (head_size, head_size_v))

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_ENCODERS)

    @classmethod
    def _yes(cls) -> bool:
        return True

    supports_sliding_window = supports_sink = supports_non_causal = _yes
    supports_batch_invariance = supports_per_head_quant_scales = _yes


@dataclasses.dataclass
class FlashgenMetadata:
    """One step of one group of layers. The tensors are vLLM's own buffers, which a graph reads again at each replay.

    vLLM's wrappers and connectors use these fields by the names that its FlashAttention back end has.
    """

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    stated_lengths: tuple[int, int]


class FlashgenMetadataBuilder(AttentionMetadataBuilder):
    """vLLM makes it before it allocates the cache and before it captures a graph, so it warms the kernels up."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._limits = StepLimits.of(vllm_config)
        # A layer of chunked local attention makes a request of each chunk.
        if chunks := [layer.attention_chunk_size for layer in self._layers if hasattr(layer, "attention_chunk_size")]:
            requests = 2 * self._limits.requests + self._limits.tokens // min(chunks)
            self._limits = dataclasses.replace(self._limits, requests=requests)
        for layer in self._layers:
            in_prefix_lm = vllm_config.model_config.is_mm_prefix_lm and layer.use_mm_prefix
            if getattr(layer, "doc_range_segments", False) or (in_prefix_lm and _decodes(layer)):
                raise ArgumentError(f"{layer.layer_name} lets the tokens of an image or a block see ahead: {_ANOTHER}")
        self._warm: set[bool] = set()
        self._warm_up(all(map(_decodes, self._layers)))
        if vllm_config.attention_config.use_non_causal:
            self._warm_up(False)

    def _warm_up(self, causal: bool) -> None:
        for layer in self._layers:
            layer.impl.warm_up(layer, causal, self.kv_cache_spec.block_size, self._limits, self.device)
        self._warm.add(causal)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> FlashgenMetadata:
        step = common_attn_metadata
        if isinstance(step.causal, torch.Tensor):
            raise ArgumentError(f"this model is causal in some requests of a batch and not in others: {_ANOTHER}")
        if step.causal not in self._warm:  # a wrapper may turn the causal mask off, which shows in the first dummy run
            self._warm_up(step.causal)
        requests = len(step.query_start_loc) - 1
        return FlashgenMetadata(
            step.num_actual_tokens,
            step.max_query_len,
            step.max_seq_len,
            step.query_start_loc,
            step.seq_lens[:requests],
            step.block_table_tensor[:requests],
            step.slot_mapping,
            step.causal,
            self._limits.stated(requests, step.max_query_len, step.max_seq_len),
        )

    def update_draft_decode_metadata(self, metadata: FlashgenMetadata) -> None:
        """There is nothing to update, because the kernels read every length on the device."""


def _decodes(layer: Any) -> bool:
    return bool(layer.attn_type == AttentionType.DECODER)


class FlashgenImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if given := [name for name, value in unknown.items() if value is not None]:
            raise ArgumentError(f"this model's attention has {given[0]}, which FLASHGEN does not serve: {_ANOTHER}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap = float(scale), logits_soft_cap or None
        self.alibi_slopes, self.sinks, self._window = alibi_slopes, sinks, sliding_window
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self._cached = attn_type not in _ENCODERS
        self._fp8 = self._cached and kv_cache_dtype in FP8_CACHES
        self._slopes: Tensor | None = None
        self._calls: dict[bool, PackedCall | KernelCall] = {}  # by whether the step is causal

    def warm_up(self, layer: Any, causal: bool, page_size: int, limits: StepLimits, device: torch.device) -> None:
        """Loads the layer's kernels, and makes its call."""
        # A model that names its layers' back end skips vLLM's validation.
        if self._cached and (why := _why_unserved(layer.dtype, self.kv_cache_dtype, self.head_size, layer.head_size_v)):
            raise ArgumentError(why)
        if self.alibi_slopes is not None and self._slopes is None:  # made here, they are not dropped with the weights
            self._slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=device)
        own = {} if self._slopes is None else {"alibi_slopes": self._slopes}
        window = (self._window - 1, 0 if causal else self._window - 1) if self._window else None
        options: dict[str, Any] = {"causal": causal, "window": window, "softcap": self.logits_soft_cap}
        problem = Problem(
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            seqlen_q=1,
            head_dim=self.head_size,
            value_dim=layer.head_size_v,
            dtype=layer.dtype,
            kv_dtype="fp8" if self._fp8 else None,
            varlen=True,
            page_size=page_size if self._cached else None,
            alibi=self._slopes is not None,
            sinks=self.sinks is not None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **options,
        )
        problems, name = limits.problems(problem, decodes=self._cached), device_name_of(device)
        if problem.batch_invariant:
            self._calls[causal] = KernelCall(invariant_kernel(problems[0], name), own, scale=self.scale)
        else:
            warm_up(problems, name)
            self._calls[causal] = PackedCall(own, scale=self.scale, **options)

    def _caches(self, kv_cache: Any) -> tuple[Tensor, Tensor]:
        """Returns K and V as (pages, page_size, kv_heads, dim). The cache keeps the views, so they go when it does."""
        if (views := getattr(kv_cache, "flashgen_views", None)) is None:
            both = (kv_cache.view(torch.float8_e4m3fn) if self._fp8 else kv_cache.detach()).transpose(1, 2)
            views = kv_cache.flashgen_views = both[..., : self.head_size], both[..., self.head_size :]
        return views

    def _descales(self, layer: Any) -> dict[str, Tensor]:
        return {"k_descale": layer._k_scale, "v_descale": layer._v_scale} if self._fp8 else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._cached:
            return
        if (rows := slot_mapping.shape[0]) != key.shape[0]:  # a graph's padding may have no slots
            key, value = key[:rows], value[:rows]
        append_kv(*self._caches(kv_cache), key, value, slot_mapping, **self._descales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FlashgenMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """The rows of a graph's padding follow the last offset, so they see no key and get zeros."""
        if output_scale is not None or output_block_scale is not None:
            raise ArgumentError("FLASHGEN does not quantise its output: turn off the pass fuse_attn_quant")
        if (step := attn_metadata) is None:  # a profiling run
            return output.fill_(0)
        named = self._descales(layer)
        if self._fp8 and query.dtype == torch.float8_e4m3fn:  # a few models quantise it themselves
            named["q_descale"] = layer._q_scale
        if self.sinks is not None:  # a loader may have moved their data since the last step
            named["sinks"] = self.sinks.detach()
        if self._cached:
            key, value = self._caches(kv_cache)
            named["block_table"], named["seqused_k"] = step.block_table, step.seq_lens
        else:
            named["cu_seqlens_k"] = step.query_start_loc
        self._calls[step.causal](step.stated_lengths, query, key, value, step.query_start_loc, out=output, **named)
        return output
