"""The back end FLASHGEN_MLA, which decodes latent attention, and its prefill back end FLASHGEN.

vLLM's own code writes the cache, absorbs the projections, and gathers and merges the cached context of a prefill.
"""

import dataclasses
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from flashgen.api import attention_varlen
from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor
from flashgen.integrations.vllm.backend import FP8_CACHES, CommonBackend
from flashgen.integrations.vllm.planning import PackedCall, StepLimits, device_name_of, warm_up
from flashgen.problem import Problem

__all__ = ["FlashgenMLABackend", "FlashgenMLAPrefillBackend"]


class FlashgenMLABackend(CommonBackend, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "FLASHGEN_MLA"

    @staticmethod
    def get_impl_cls() -> type["FlashgenMLAImpl"]:
        return FlashgenMLAImpl

    @staticmethod
    def get_builder_cls() -> type["FlashgenMLAMetadataBuilder"]:
        return FlashgenMLAMetadataBuilder


@dataclasses.dataclass
class FlashgenMLADecodeMetadata(MLACommonDecodeMetadata):
    block_table: Tensor
    seq_lens: Tensor
    dcp_tot_seq_lens: None
    query_start_loc: Tensor
    stated_lengths: tuple[int, int]


class FlashgenMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM plans a latent prefill on the host
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._limits = StepLimits.of(vllm_config)
        # A model's own kind of layer may count the heads of every rank. Its impl has this rank's.
        impl = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl
        problem = Problem(
            heads=impl.num_heads,
            kv_heads=1,
            seqlen_q=1,
            head_dim=impl.head_size,
            value_dim=impl.kv_lora_rank,
            shared_kv=impl.kv_lora_rank < impl.head_size,
            dtype=vllm_config.model_config.dtype,
            kv_dtype="fp8" if impl.kv_cache_dtype in FP8_CACHES else None,
            causal=True,
            varlen=True,
            page_size=kv_cache_spec.block_size,
        )
        warm_up(self._limits.problems(problem, prompts=False), device_name_of(device))

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **unused: Any,
    ) -> FlashgenMLADecodeMetadata:
        return FlashgenMLADecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=None,
            query_start_loc=query_start_loc_device,
            stated_lengths=self._limits.stated(len(seq_lens_device), max_query_len, max_seq_len),
        )


class FlashgenMLAImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        for name in "alibi_slopes", "sliding_window", "logits_soft_cap", "sinks":
            if layer.get(name) is not None:
                raise ArgumentError(f"this latent attention has {name}: use another attention back end")
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self._call = PackedCall({}, scale=self.scale, causal=True)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step, k = attn_metadata.decode, kv_c_and_k_pe_cache.unsqueeze(2)
        named = {"block_table": step.block_table, "seqused_k": step.seq_lens}
        if self.kv_cache_dtype in FP8_CACHES:
            named["k_descale"] = named["v_descale"] = layer._k_scale
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return self._call(step.stated_lengths, q, k, k[..., : self.kv_lora_rank], step.query_start_loc, **named), None


class FlashgenMLAPrefillBackend(MLAPrefillBackend):
    """The rows of K change with each chunk of context, so these are plain calls, whose fast paths take any length."""

    supported_dtypes = CommonBackend.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return "FLASHGEN"

    def clone(self) -> "FlashgenMLAPrefillBackend":
        """Each builder takes a clone, and only clones run. So this is where the kernels are warmed up."""
        config, clone = self.vllm_config, super().clone()
        clone._limits = StepLimits.of(config)
        dims = {"head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim, "value_dim": self.v_head_dim}
        for causal in True, False:
            shape = {"heads": self.num_heads, "seqlen_q": 1, "dtype": config.model_config.dtype, **dims}
            problems = clone._limits.problems(Problem(varlen=True, causal=causal, **shape), decodes=False)
            warm_up(problems, device_name_of(config.device_config.device))
        return clone  # type: ignore[no-any-return]

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        offsets, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        return self._attend(
            q, k, v, offsets, offsets, longest, longest, causal=True, return_lse=return_softmax_lse, out=out
        )

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        lengths = chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len, chunk.max_seq_len
        return self._attend(q, k, v, *lengths, return_lse=True, out=out)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets_q: Tensor,
        offsets_k: Tensor,
        queries: int,
        keys: int,
        **options: Any,
    ) -> Any:
        queries, keys = self._limits.stated(len(offsets_q) - 1, queries, keys)
        return attention_varlen(
            q, k, v, offsets_q, offsets_k, max_seqlen_q=queries, max_seqlen_k=keys, scale=self.scale, **options
        )
