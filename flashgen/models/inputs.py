"""Makes the smallest usual inputs of a Transformers model, from the names of its parameters."""

import inspect
import math
from typing import Any

import torch

from flashgen.models.weightless import stand_in

# These differ, which is how cross-attention shows.
_ENCODER_TOKENS = 8
_DECODER_TOKENS = 5

_MEDIA = {"pixel_values": "vision", "grid_thw": "vision", "input_features": "audio", "input_values": "audio"}


def medium_of(model: Any) -> str:
    """Returns "text", "vision" or "audio"."""
    names = inspect.signature(model.forward).parameters
    return "text" if "input_ids" in names else next((_MEDIA[name] for name in names if name in _MEDIA), "other")


def inputs_for(model: Any, larger: bool) -> dict[str, Any]:
    """Returns the keywords of one forward pass. `larger` doubles each length that the config does not fix."""
    names, config, factor = inspect.signature(model.forward).parameters, model.config, 1 + larger
    # A composite model keeps the sizes of its inputs in the config of the part that reads them.
    parts = config, *(getattr(config, key, None) for key in ("encoder", "encoder_config", "vision_config"))

    def setting(*keys: str, default: Any = None) -> Any:
        return next(filter(None, (getattr(part, key, None) for part in parts for key in keys)), default)

    def tokens(count: int, reader: Any) -> Any:
        """MusicGen's decoder takes a row for each codebook."""
        return torch.full(
            (getattr(reader, "num_codebooks", 1) if "musicgen" in config.model_type else 1, count * factor), 3
        )

    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in names else {}
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = tokens(_DECODER_TOKENS, getattr(config, "decoder", None))
    if "lang_ids" in names:
        inputs["lang_ids"] = torch.zeros(1, dtype=torch.long)
    channels = setting("num_channels", "in_channels", default=3)
    if "input_ids" in names:
        inputs["input_ids"] = tokens(_ENCODER_TOKENS, config)
    elif "grid_thw" in names:  # the image comes as a list of patches
        side, patch = 12 * factor, (channels, setting("temporal_patch_size", default=1), config.patch_size**2)
        inputs[next(iter(names))] = stand_in((side * side, math.prod(patch)))
        inputs["grid_thw"] = torch.tensor([[1, side, side]])
    elif "pixel_values" in names:
        size = setting("image_size", default=224 * factor)
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        inputs["pixel_values"] = stand_in((1, *frames, channels, *([size] * 2 if isinstance(size, int) else size)))
    elif "input_features" in names:
        frames = 2 * setting("max_source_positions", default=100 * factor)
        inputs["input_features"] = stand_in((1, setting("num_mel_bins", default=80), frames))
    elif "input_values" in names:
        inputs["input_values"] = stand_in((1, 4000 * factor))
    return inputs
