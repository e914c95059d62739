"""Where a config comes from, how it was saved, and what a broken one gets."""

import json
import sys
import types

import pytest

from flashgen.errors import ArgumentError
from flashgen.models import read_model
from tests.models.configs import GEMMA_3, LLAMA

TEXT = json.dumps(LLAMA | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
NULLS = dict.fromkeys(("head_dim", "layer_types", "sliding_window", "text_config", "dtype", "alibi", "kv_lora_rank"))
SAVED = {
    "UTF-8 with a mark": TEXT.encode("utf-8-sig"),
    "UTF-16 LE": ("\ufeff" + TEXT).encode("utf-16-le"),
    "UTF-16 BE": ("\ufeff" + TEXT).encode("utf-16-be"),
    "Windows-1252": TEXT.encode("cp1252"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "nulls": LLAMA | NULLS,
    "unknown keys": LLAMA | {"colour": {"deep": [1, None]}, "time_step_limit": [0.0, float("inf")]},
    "numbers of other types": LLAMA | {"num_attention_heads": 32.0, "hidden_size": "4096"},
}


@pytest.mark.parametrize("form", SAVED)
def test_however_a_file_was_saved_it_reads_the_same(read, form):
    assert read(SAVED[form]) == read(LLAMA)


BROKEN = {
    "is empty": b" \r\n",
    r"not valid JSON \(.*line 3": b'{\n"a": 1,\n"b" 2}',
    "nested deeper than the limit of 64 levels": b"[" * 100_000,
    "does not hold a JSON object": b"[]",
    "describes no attention: it has no num_attention_heads": {"model_type": "resnet", "depths": [3, 4]},
    "describes no attention.*recurrent": {"model_type": "mamba2", "num_heads": 128, "head_dim": 64},
    "none of its layers": LLAMA | {"layer_types": ["linear_attention"]},
    "joins two models": {"encoder": LLAMA, "decoder": LLAMA},
    'num_attention_heads is "many"': LLAMA | {"num_attention_heads": "many"},
    "num_attention_heads is 0": LLAMA | {"num_attention_heads": 0},
    "head_dim is true": LLAMA | {"head_dim": True},
    "num_hidden_layers is 1000000000": LLAMA | {"num_hidden_layers": 10**9},
    "num_key_value_heads is 5: it must be a divisor": LLAMA | {"num_key_value_heads": 5},
    "do not divide the width": LLAMA | {"hidden_size": 4100},
    "neither head_dim nor hidden_size": {"n_head": 4},
    "qk_rope_head_dim is null": LLAMA | {"kv_lora_rank": 512},
    "attn_logit_softcapping is -1": LLAMA | {"attn_logit_softcapping": -1},
    "alibi is .*true or false": LLAMA | {"alibi": "no"},
    "layer_types has 50000 entries, and the limit is 4096": LLAMA | {"layer_types": list(map(str, range(50_000)))},
    "layers_block_type has 4097 entries": LLAMA | {"layers_block_type": ["attention"] * 4097},
    "no_rope_layers has 4097 entries": LLAMA | {"attention_chunk_size": 8, "no_rope_layers": [1] * 4097},
    "hybrid_override_pattern has 4097 entries": LLAMA | {"hybrid_override_pattern": "*" * 4097},
    "per_layer_config has 4097 entries": LLAMA | {"per_layer_config": {layer: {} for layer in range(4097)}},
    "layer_types is 3: it must be a list": LLAMA | {"layer_types": 3},
    "layer_types is .*list of names": LLAMA | {"layer_types": [[]]},
    "text_config is .*an object": LLAMA | {"text_config": "llama"},
    "text_config.sliding_window is -4": GEMMA_3 | {"text_config": {"sliding_window": -4}},
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_gets_one_line_with_its_name_and_the_cause(read, cause):
    with pytest.raises(ArgumentError, match=f"config.json.*{cause}") as caught:
        read(BROKEN[cause])
    assert "\n" not in str(caught.value)


def test_weights_are_not_read():
    with pytest.raises(ArgumentError, match="larger than the limit of 16 MiB"):
        read_model("/dev/zero")


@pytest.mark.filterwarnings("ignore:.*too large to build")
def test_the_longest_layer_list_gets_a_few_short_notes(read):
    names = ["full_attention", *(f"{number:01000}" for number in range(4095))]
    model = read(LLAMA | {"layer_types": names})
    assert model.layers == read(LLAMA).layers and len("".join(model.notes)) < 1000
    assert any(note.startswith("4091 of 4096 layers are of other kinds") for note in model.notes)


def test_a_folder_stands_for_its_config(read, tmp_path):
    with pytest.raises(ArgumentError, match=r"cannot read .*config\.json"):
        read_model(str(tmp_path))
    assert read(LLAMA) == read_model(str(tmp_path))


def test_only_a_name_that_is_no_path_goes_to_the_hub(read, tmp_path, monkeypatch):
    expected, asked = read(LLAMA), []

    def download(name, file):
        asked.append(name)
        if name != "maker/model":
            raise OSError("404 Not Found\nand many more lines")
        return str(tmp_path / file)

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download))
    monkeypatch.chdir(tmp_path)
    assert read_model("maker/model") == expected
    with pytest.raises(ArgumentError, match=r"no file or folder maker/other.*\(404 Not Found\)"):
        read_model("maker/other")
    for path in ("./missing", "maker/config.json", "a/b/c"):
        with pytest.raises(ArgumentError, match="cannot read"):
            read_model(path)
    assert asked == ["maker/model", "maker/other", "maker/other"]  # its config, and then its index


def test_a_name_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ArgumentError, match=r"pip install 'flashgen\[hub\]'"):
        read_model("maker/model")
