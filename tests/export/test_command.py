"""`flashgen export`: what it refuses, and the files that it must not lose."""

import json
from pathlib import Path

import pytest

from flashgen import checking
from flashgen.cache import store
from tests.tuning.faults import compile_with_fault

SHAPE = "--batch 2 --heads 2 --kv-heads 1 --head-dim 16 --seqlen 40 --causal --set family=mma,block_m=32,block_n=32"
EXPORT = f"export --name attn -o out {SHAPE}"


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *((f"--name '{name}' -o out", "C identifier") for name in ("my-attn", "2fast", "", "../x", "é", "int", "a\n")),
        ("--name stdio -o out", "system header"),
        (f"--name {'a' * 65} -o out", "longer than 64"),
        ("--name attn -o out --seqlen 64,128", "one kernel"),
        ("--name attn", "--output"),
        ("-o out", "--name"),
        (f"--name attn -o file/out {SHAPE}", "file is not a folder"),
        ("--name attn -o out --source missing.cu", "cannot read missing.cu"),
    ],
)
def test_bad_arguments_write_nothing(flashgen, arguments, words):
    Path("file").touch()
    status, out, err = flashgen(f"export {arguments}")
    assert (status, out, len(err.splitlines())) == (2, "", 1) and words in err
    assert not Path("out").exists()


def test_only_files_that_are_as_it_left_them_are_overwritten(flashgen, passing_check):
    about = flashgen(f"{EXPORT} --json").json
    first = contents()
    assert sorted(Path(file).name for file in about["files"]) == sorted(first)
    assert first["attn.cu"].decode() == flashgen(f"inspect {SHAPE}").out
    assert flashgen(EXPORT).status == 0 and contents() == first
    assert flashgen(f"{EXPORT} --seqlen-k 99").status == 0 and contents() != first

    Path("out/attn_example.c").write_text("mine")
    Path("out/other.h").write_text("mine too")
    before = contents()
    status, _, err = flashgen(EXPORT)
    assert status == 2 and "attn_example.c (changed since the last export)" in err and "--force" in err
    status, _, err = flashgen(EXPORT.replace("attn", "other"))
    assert status == 2 and "other.h (not written by an export of this name)" in err
    assert contents() == before
    assert flashgen(f"{EXPORT} --force").status == 0 and contents() == {**first, "other.h": b"mine too"}

    Path("project").mkdir()
    Path("project/CMakeLists.txt").write_text("mine")
    assert "CMakeLists.txt (not written" in flashgen(EXPORT.replace("-o out", "-o project")).err
    assert contents("project") == {"CMakeLists.txt": b"mine"}


def test_an_edited_source_is_exported_and_stays_the_users(flashgen, passing_check):
    assert flashgen(EXPORT).status == 0
    source = Path("out/attn.cu")
    source.write_text(edited := "// my note\n" + source.read_text())
    about = flashgen("export --name attn -o out --source out/attn.cu --json").json
    assert (about["origin"], about["problem"]["causal"], source.read_text()) == ("pinned", True, edited)
    assert "attn.cu (changed" in flashgen(EXPORT).err and source.read_text() == edited

    for text in edited, edited + "// more\n":  # elsewhere it is only a copy, which the next edit replaces
        Path("k.cu").write_text(text)
        assert flashgen("export --name attn -o copy --source k.cu").status == 0
        assert Path("copy/attn.cu").read_text() == text


def test_a_source_in_the_folder_keeps_the_bytes_that_its_editor_gave_it(flashgen, passing_check):
    assert flashgen(EXPORT).status == 0
    source = Path("out/attn.cu")
    source.write_bytes(edited := ("// caf\xe9\n" + source.read_text()).replace("\n", "\r\n").encode("cp1252"))
    for force in "", "--force":
        assert flashgen(f"export --name attn -o out --source {source} {force}").status == 0
        assert source.read_bytes() == edited


def test_exporting_an_edit_makes_up_no_default_of_the_launcher(flashgen, passing_check):
    first = flashgen(f"{EXPORT} --top-left --window 9 --softcap 30 --json").json
    launcher = Path("out/attn.c").read_text()
    again = flashgen("export --name attn -o out --source out/attn.cu --json").json
    assert (again["problem"], again["config"]) == (first["problem"], first["config"])
    assert Path("out/attn.c").read_text() == launcher

    Path("out/attn.cu").rename("k.cu")
    status, _, err = flashgen("export --name attn -o other --source k.cu")
    assert status == 2 and "give --window and --softcap" in err
    assert flashgen("export --name attn -o other --source k.cu --window 5 --softcap 3").status == 0
    assert ".softcap = 3.0" in Path("other/attn.c").read_text()


def test_a_kernel_that_fails_the_gate_is_not_exported(flashgen, monkeypatch):
    monkeypatch.setattr(store, "compile_source", lambda *given: compile_with_fault("wrong", *given))
    monkeypatch.setattr("flashgen.cli.export.copy_binary", lambda *given: store.Binary("", "", "", b"", ""))
    status, out, err = flashgen(EXPORT)
    assert (status, out) == (1, "") and "nothing was exported" in err and "wrong result" in err
    assert not Path("out").exists()


@pytest.mark.slow
def test_the_full_check_runs_once(flashgen, monkeypatch):
    status, out, err = flashgen(EXPORT.replace("--head-dim 16", "--head-dim 12"))
    assert status == 0 and "passed the correctness check on the emulator" in out and "padded with zeros, to 16" in err
    check = json.loads(Path("out/attn.flashgen.json").read_text())["check"]
    assert (check["passed"], check["level"]) == (True, "full") and 0 < check["error_ratio"] <= 1
    assert "PADDING" in Path("out/attn.h").read_text()
    monkeypatch.delattr(checking, "verify")
    assert flashgen(EXPORT.replace("--head-dim 16", "--head-dim 12")).status == 0
