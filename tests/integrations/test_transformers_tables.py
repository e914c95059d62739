"""A model that takes its attention from a table of its own says so, and stays right."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.integrations.transformers import register
from tests.integrations.models import assert_close, assert_matches_eager, generate_batch, padding, tiny, tokens

register()

SAYS_SO = "'fgen' has no effect on .*Attention, which the model takes from its own table"


@pytest.mark.parametrize("name", ["gpt_neo", "git"])
def test_a_new_model(name, calls):
    with pytest.warns(FlashgenWarning, match=SAYS_SO):
        assert_matches_eager(name, padding("left"), input_ids=tokens(), attention_mask=padding("left"))
        model = tiny(name)
    assert not calls
    with pytest.raises(ArgumentError, match="continuous batching cannot use 'fgen'"):
        generate_batch(model, [[5, 6]])


def test_a_loaded_model_switches_its_other_layers(calls):
    model = tiny("git", "eager").requires_grad_(False)
    inputs = {"input_ids": tokens(), "pixel_values": torch.randn(2, 3, 32, 32)}
    expected = model(**inputs).logits
    with pytest.warns(FlashgenWarning, match=SAYS_SO):
        model.set_attn_implementation("fgen")
    assert_close(model(**inputs).logits, expected)
    assert len(calls) == 1  # the image encoder's


def test_transformers_itself_declines_to_switch_a_model_with_no_other_layers(monkeypatch):
    model, logged = tiny("gpt_neo", "eager"), []
    monkeypatch.setattr(transformers.modeling_utils.logger, "warning", logged.append)
    model.set_attn_implementation("fgen")
    assert model.config._attn_implementation == "eager" and "does not support setting its attention" in logged[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no effect on superpoint")
def test_every_such_model_in_transformers():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    lookup = re.compile(r"_CLASSES\[[\w.]*attn_implementation\]")
    kinds = [path.stem.removeprefix("modeling_") for path in sources if lookup.search(path.read_text())]
    assert {"gpt_neo", "git", "sam"} < set(kinds)
    for kind in kinds:
        text = {"text_config": {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}} if "ocr" in kind else {}
        config = transformers.AutoConfig.for_model(kind.replace("data2vec_", "data2vec-"), **text)
        auto = transformers.AutoModelForKeypointMatching if kind == "superglue" else transformers.AutoModel
        with pytest.warns(FlashgenWarning, match=SAYS_SO), torch.device("meta"):
            auto.from_config(config, attn_implementation="fgen")
