"""What a program names in a release is still there. Only optional things may have been added."""

import builtins
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import flashgen
from flashgen.gpus import GPUS
from tests.release import surface
from tests.release.fixtures import RELEASES, interface
from tests.release.using import command, run

POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
PROBLEM = flashgen.Problem(heads=1, seqlen_q=16, head_dim=16, dtype="fp32")


def each(part, quick=None):
    cases = [
        pytest.param(name, then, id=f"{release}-{name}", marks=() if quick in (None, name) else pytest.mark.slow)
        for release in RELEASES
        for name, then in interface(release)[part].items()
    ]
    return pytest.mark.parametrize(("name", "then"), cases)


@each("names")
def test_a_public_name_takes_the_same_calls(name, then):
    value = surface.resolve(name)
    assert value is not None
    if "bases" in then:
        assert set(then["bases"]) <= {base.__name__ for base in value.__mro__}
    if "parameters" in then:
        old, new = then["parameters"], surface.parameters(value)
        assert {key: new.get(key) for key in old} == old
        positional = [key for key, (kind, _) in old.items() if kind in POSITIONAL]
        assert list(new)[: len(positional)] == positional
        assert [key for key in new.keys() - old.keys() if new[key][1] == "required"] == []


def test_the_package_still_lists_its_names(release):
    names = {name.removeprefix("flashgen:") for name in interface(release)["names"]}
    assert set(filter(str.isidentifier, names)) <= set(flashgen.__all__)
    assert set(interface(release)["gpus"]) <= GPUS.keys()


def test_returned_objects_keep_their_attributes(release, empty_folder):
    objects, then = surface.returned_objects(), interface(release)["attributes"]
    for name, attributes in then.items():
        for attribute, kind in attributes.items():
            assert isinstance(getattr(objects[name], attribute), getattr(builtins, kind or "object")), (name, attribute)
    assert flashgen.Gradients._fields == tuple(then["gradients"])  # callers unpack it


@each("commands")
def test_a_command_takes_the_same_flags(name, then):
    now = surface.commands()[name]
    assert {flag: now.get(flag) for flag in then} == then
    assert [flag for flag in now.keys() - then.keys() if now[flag]["required"]] == []


@each("problems")
def test_problem_options_mean_what_they_did(name, then):
    assert [flashgen.Problem(**row) for row in command(name)] == [flashgen.Problem(**row) for row in then]


@pytest.mark.parametrize("suite", ["standard", "decode", "models", "video"])
def test_bench_knows_its_suites_and_peers(suite):
    peers = "cudnn,torch-flash,efficient,flex,fa2,fa3,fa4"
    with pytest.raises(flashgen.FlashgenError, match=f"the {suite} suite"):  # it has no such head dim
        command(f"bench --suite {suite} --peers {peers} --head-dim 7 --device emu:h100")


@each("json", quick="common")
def test_json_output_keeps_its_keys(name, then, empty_folder):
    lost = {line: sorted(set(keys) - surface.json_keys(command(line))) for line, keys in then.items()}
    assert {line: keys for line, keys in lost.items() if keys} == {}


def test_the_ops_take_what_an_exported_program_recorded(release):
    importlib.import_module("flashgen.integrations.torch")
    for text in interface(release)["ops"]:
        name, arguments, results = text.removeprefix("flashgen::").replace("(", ") -> ", 1).split(") -> ")
        schema = getattr(torch.ops.flashgen, name).default._schema
        assert str(schema).startswith(f"flashgen::{name}({arguments}") and str(schema).endswith(f") -> {results}")
        assert all(argument.has_default_value() for argument in schema.arguments[arguments.count(", ") + 1 :])


@pytest.mark.slow
def test_the_command_reads_its_device_and_cache_from_the_environment(empty_folder, monkeypatch):
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:t4")
    line = "inspect --head-dim 16 --dtype fp32 --emit cubin -o k.cubin"
    run(sys.executable, "-m", "flashgen", *line.split())
    assert Path("k.cubin").read_bytes() in [path.read_bytes() for path in Path("cache").glob("kernels/*sm_75*.cubin")]


def test_calls_read_the_environment(empty_folder, monkeypatch):
    ones = np.ones((1, 16, 1, 16), np.float32)
    for name, value in {"DEVICE": "emu:t4", "STRICT": "1", "VERIFY": "0"}.items():
        monkeypatch.setenv(f"FLASHGEN_{name}", value)
    with pytest.raises(flashgen.FlashgenError, match="FLASHGEN_STRICT"):
        flashgen.load(PROBLEM)
    monkeypatch.setenv("FLASHGEN_STRICT", "0")
    assert flashgen.load(PROBLEM).device == "emu:t4"
    assert (flashgen.attention(ones, ones, ones) == 1).all()
    assert list(Path("cache/kernels").glob("*.cubin")) and not list(Path("cache").glob("checks/*/*"))


def test_a_bad_argument_is_still_a_value_error():
    with pytest.raises(ValueError) as caught:
        flashgen.Problem(heads=3, kv_heads=2, seqlen_q=1, head_dim=16)
    assert isinstance(caught.value, flashgen.FlashgenError)
