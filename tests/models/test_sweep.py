"""The default config of every causal model in Transformers, against the model's own modules."""

import collections
import warnings

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.models import read_model, workload
from flashgen.problem import MAX_HEAD_DIM
from tests.models.oracle import Shape, causal_model, self_attention


def shapes(model):
    """The language model's self-attention. An encoder's counts only where there is no decoder."""
    layers = [layer for layer in model.layers if not (layer.tower or layer.cross)]
    return {
        Shape(
            *(getattr(layer, name) for name in Shape._fields[:5]),
            layer.window and layer.window[0] + 1,
            layer.softcap,
            layer.sinks,
            layer.latent,
            "alibi" if layer.alibi else "bias" if layer.bias else None,
        )
        for layer in [layer for layer in layers if layer.causal] or layers
    }


def verdict(model_type, folder):
    try:
        config = transformers.CONFIG_MAPPING[model_type]()
    except Exception:
        return "has no default config"
    config.save_pretrained(folder)
    expected = self_attention(built, model_type) if (built := _built(config)) else None
    try:
        with warnings.catch_warnings(record=True, action="always", category=FlashgenWarning) as caught:
            model = read_model(str(folder))
    except ArgumentError:
        return "refused, and has no attention" if expected == set() else "refused"
    assert workload(model, [{}], has_bf16=True).problems
    if expected is None:  # there are no modules to agree with, so the user must be told
        warned = any("could not run it" in str(warning.message) for warning in caught)
        return "cannot be built, and warns" if warned else f"WRONG: no warning, and {shapes(model)}"
    if any(layer.causal and not (layer.decodes or layer.tower) for layer in model.layers):
        return "WRONG: a causal layer does not decode"
    expected = {one._replace(latent=None) if one.latent and one.latent[0] > MAX_HEAD_DIM else one for one in expected}
    return "agrees" if shapes(model) == expected else f"WRONG: {shapes(model)}, where the modules have {expected}"


def _built(config):
    try:
        return causal_model(config)
    except Exception:  # some defaults leave out a size
        return None


@pytest.mark.slow
def test_every_causal_model_agrees_with_its_modules_or_is_refused(tmp_path):
    found = collections.defaultdict(list)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        found[verdict(model_type, tmp_path)].append(model_type)
    for outcome, names in found.items():
        print(len(names), outcome, *names[: 20 * (outcome != "agrees")])
    assert not {outcome: names for outcome, names in found.items() if outcome.startswith("WRONG")}
    assert len(found["refused"]) <= 2 and len(found["agrees"]) >= 0.85 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
