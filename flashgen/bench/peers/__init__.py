"""Adapters that call each peer library on PyTorch tensors, with its own layout and argument names."""

from flashgen.bench.peers.base import KvSource, Peer, Unsupported, timed_pass, unpaged, with_narrow_v
from flashgen.bench.peers.flash_attn import FlashAttn2, FlashAttn3, FlashAttn4
from flashgen.bench.peers.pytorch import Flex, Sdpa, TorchFlash

PEERS: dict[str, Peer] = {
    "cudnn": Sdpa("CUDNN_ATTENTION"),
    "torch-flash": TorchFlash("FLASH_ATTENTION"),
    "efficient": Sdpa("EFFICIENT_ATTENTION"),
    "flex": Flex(),
    # Versions 2 and 4 install into the same package, so the package alone does not show which is present.
    "fa2": FlashAttn2("flash-attn", "flash_attn.flash_attn_interface"),
    "fa3": FlashAttn3("flash-attn-3", "flash_attn_3.flash_attn_interface", "flash_attn_interface"),
    "fa4": FlashAttn4("flash-attn-4", "flash_attn.cute"),
}


__all__ = ["PEERS", "KvSource", "Peer", "Sdpa", "Unsupported", "timed_pass", "unpaged", "with_narrow_v"]
