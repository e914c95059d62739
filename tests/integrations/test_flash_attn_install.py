"""What programs and libraries see after `install()`. It changes the whole process, so each test starts one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INSTALL = "from flashgen.integrations.flash_attn import install"

MODULES = f"""
import importlib.metadata, importlib.util, subprocess, sys, warnings
import pytest
{INSTALL}
assert "real" in importlib.util.find_spec("flash_attn").origin and not importlib.util.find_spec("flash_attn_3")
install()
install()
warnings.simplefilter("ignore")

import flash_attn, flash_attn_interface, flash_attn_3.flash_attn_interface
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from flash_attn.layers.rotary import apply_rotary_emb
from flash_attn.ops.triton.rotary import apply_rotary
from flashgen.integrations import flash_attn as fa2
from flashgen.integrations.flash_attn_modules import passes, version3
assert flash_attn.flash_attn_func is flash_attn.flash_attn_interface.flash_attn_func is fa2.flash_attn_func
assert flash_attn.flash_attn_interface._flash_attn_backward is passes._flash_attn_backward
for module in flash_attn_interface, flash_attn_3.flash_attn_interface:
    assert module.flash_attn_func is version3.flash_attn_func
assert flash_attn.__version__ == importlib.metadata.version("flash-attn") == "2.8.4"
assert flash_attn_3.__version__ == importlib.metadata.version("flash_attn_3") == "3.0.0"
assert not list(importlib.metadata.distributions(path=["nowhere"]))

for name in "flash_attn.modules.mha", "flash_attn.ops.triton.layer_norm", "flash_attn.cute":
    with pytest.raises(ModuleNotFoundError, match="flashgen's drop-in here, .* flash_attn.bert_padding"):
        importlib.import_module(name)
assert importlib.util.find_spec("flash_attn.cute") is None
with pytest.raises(ImportError, match="cannot import name 'RotaryEmbedding' .*flashgen"):
    from flash_attn.layers.rotary import RotaryEmbedding

from flashgen.bench import PEERS
for peer in "fa2", "fa3", "fa4":
    with pytest.raises(ImportError, match="flashgen's drop-in"):
        PEERS[peer].load()

subprocess.run([sys.executable, "-c", "import importlib.metadata as m; m.version('flash-attn-3')"], check=True)
"""

TRANSFORMERS = """
import torch
from transformers.modeling_flash_attention_utils import FLASH_ATTENTION_COMPATIBILITY_MATRIX as versions
from transformers.utils import is_flash_attn_2_available, is_flash_attn_greater_or_equal
from flashgen.runtime.dispatch import DISPATCHERS
from tests.integrations.models import assert_close, generate, padding, tiny, tokens

assert is_flash_attn_2_available() and is_flash_attn_greater_or_equal("2.6")
assert [versions[number]["pkg_availability_check"]() for number in (2, 3, 4)] == [True, True, False]

def agrees(name, how, side):
    with torch.no_grad():
        ours, eager = (tiny(name, one)(tokens(), attention_mask=padding(side)).logits for one in (how, "eager"))
    assert_close(ours, eager, padding(side))

agrees("llama", "flash_attention_2", "left")
agrees("llama", "flash_attention_3", "right")
assert DISPATCHERS["attention_varlen"].plans_made
"""

MORE_MODELS = """
for how in "flash_attention_2", "flash_attention_3":
    agrees("gemma2", how, None)
    agrees("modernbert", how, "right")
    ours, eager = tiny("mistral", "eager"), tiny("mistral", "eager")
    ours.set_attn_implementation(how)
    for side in "left", None:
        assert_close(*(generate(model, tokens(), attention_mask=padding(side))[1] for model in (ours, eager)))
    packed = {"input_ids": tokens(1), "labels": tokens(1), "use_cache": False}
    packed["position_ids"] = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
    gradients = (torch.autograd.grad(model(**packed).loss, model.parameters()) for model in (ours, eager))
    torch.testing.assert_close(*gradients)

    prompts = [row[:length] for row, length in zip(tokens().tolist(), (9, 4))]
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8)
    config = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, do_sample=False)
    results = tiny("llama", how).generate_batch(prompts, config, batching)
    expected = [generate(tiny("llama", "eager"), torch.tensor([prompt]))[0][0, -3:].tolist() for prompt in prompts]
    assert [result.generated_tokens for result in results.values()] == expected
"""

DIFFUSERS = """
from diffusers.models.attention_dispatch import dispatch_attention_fn
q, k, v = torch.randn(3, 1, 9, 2, 16)
for backend in "flash", "flash_varlen", "_flash_varlen_3":
    torch.testing.assert_close(dispatch_attention_fn(q, k, v, backend=backend), dispatch_attention_fn(q, k, v))
"""

ALREADY_IMPORTED = """
import importlib.util, pytest, flashgen
from flashgen.integrations.flash_attn_modules.finder import install
import flash_attn_interface
with pytest.raises(flashgen.FlashgenError, match="real.flash_attn_interface.py.* is already imported"):
    install()
install(fa3=False)
assert "flashgen" in importlib.util.find_spec("flash_attn").origin and not importlib.util.find_spec("flash_attn_3")
"""


@pytest.fixture
def python(tmp_path):
    """Runs code in a Python that has a real flash-attn, and returns its stderr."""
    (tmp_path / "real/flash_attn/modules").mkdir(parents=True)
    for name in "flash_attn/__init__.py", "flash_attn/modules/mha.py", "flash_attn_interface.py":
        (tmp_path / "real" / name).touch()

    def run(*parts):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path / "real")])}
        result = subprocess.run([sys.executable, "-c", "\n".join(parts)], env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    return run


def test_the_modules_and_transformers_work_and_what_they_hide_is_named(python, tmp_path):
    notes = python(MODULES, TRANSFORMERS)
    for name, file in ("flash_attn", "flash_attn/__init__.py"), ("flash_attn_interface", "flash_attn_interface.py"):
        assert notes.count(f"{name} is flashgen's drop-in here, and hides {tmp_path / 'real' / file}\n") == 1


def test_a_real_flash_attn_that_is_already_imported_is_not_replaced(python):
    assert python(ALREADY_IMPORTED) == ""


@pytest.mark.slow
def test_transformers_that_was_imported_first_and_diffusers(python, tmp_path):
    shutil.rmtree(tmp_path / "real")  # Transformers would import it to find its version
    first = "import transformers\ntransformers.LlamaModel\nassert not transformers.utils.is_flash_attn_2_available()"
    python(first, INSTALL, "install()", TRANSFORMERS, MORE_MODELS, DIFFUSERS)
