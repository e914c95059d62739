"""Exported C on real hardware: built with the machine's compiler, and run as a program of its own."""

import json
import os
import shutil

import pytest

import flashgen
from flashgen import checking, cli
from flashgen.devices import open_device
from tests import standin
from tests.export.exported import assert_example_gives_pythons_bits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")]

CASES = {
    "forward": "--seqlen 200 --causal --dtype bf16",
    "backward": "--backward --seqlen 200 --causal",
    "decoding": "--kvcache --seqlen-k 512 --page-size 16 --causal --set splits=2",
}


def environment():
    """In a rehearsal the driver is the stand-in, which needs Python's library in the program."""
    options = os.environ.get(standin.OPTIONS_VARIABLE)
    return options and standin.environment_for_c() | {standin.OPTIONS_VARIABLE: options}


@pytest.mark.parametrize("case", CASES)
def test_the_example_gives_the_bits_of_the_python_call(case, unchecked, monkeypatch, tmp_path):
    """The kernel is the one that a call would pick. Other tests judge it, so the export's check is left out."""
    monkeypatch.setattr(checking, "verify", lambda *given: checking.Verdict(True, "full", "hardware"))
    batch = open_device("cuda:0").gpu.sms // 2 + 1  # more tiles than SMs, so that a persistent kernel counts them
    sizes = f"--batch {2 if case == 'decoding' else batch} --heads 2 --kv-heads 1 --head-dim 64 {CASES[case]}"
    assert cli.run(["export", "--name", "attn", "-o", str(tmp_path), "--device", "cuda:0", *sizes.split()]) == 0
    about = json.loads((tmp_path / "attn.flashgen.json").read_text())
    kernel = flashgen.load(flashgen.Problem(**about["problem"]), device="cuda:0", config=about["config"])
    assert_example_gives_pythons_bits(kernel, tmp_path, "attn", environment())
