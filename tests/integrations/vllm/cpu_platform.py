"""A vLLM platform for a machine with no GPU. vLLM's GPU model runner runs on it, in Triton's interpreter."""

import torch
from triton.runtime.interpreter import InterpreterBuilder
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

_masked_load = InterpreterBuilder.create_masked_load


def plugin():
    return f"{__name__}.EmulatorPlatform"


class EmulatorPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel's kernels are for CUDA. The CPU worker needs one op, and latent attention another."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C_cache_ops.concat_and_cache_mla = _write_latent_rows
        InterpreterBuilder.create_masked_load = _load_under_any_mask

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Validates the choice, as the CUDA platform does. The stock CPU platform ignores it."""
        options = {"device_capability": DeviceCapability(8, 0), **attn_selector_config._asdict()}
        if reasons := selected_backend.get_class().validate_configuration(**options):
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()


def _load_under_any_mask(builder, pointers, mask, *rest):
    """The interpreter makes integers of a scalar condition that it broadcasts, and then refuses them as a mask."""
    mask.data = mask.data.astype(bool)
    return _masked_load(builder, pointers, mask, *rest)


def _write_latent_rows(latent, rotary, cache, slots, *scaling):
    slots, rows = slots[slots >= 0], torch.cat([latent, rotary], -1)[: len(slots)][slots >= 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows
