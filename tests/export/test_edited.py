"""Edited sources: `verify --source` and `load(source=)`."""

import contextlib
import dataclasses
import io
import json
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import flashgen as package
from flashgen import checking, cli
from flashgen.cache import Cache
from flashgen.checking import verdicts
from flashgen.cli.edits import problems_for
from flashgen.cli.options import ProblemOptions
from flashgen.errors import ArgumentError, CacheError, CompileError, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import families, stored_variant, variants
from flashgen.kernels.edited import EditedSource
from flashgen.tuning import timer
from tests.export.exported import assert_example_gives_pythons_bits
from tests.release.make_sources import at_start_of_kernels
from tests.standin import environment_for_c, on_standin
from tests.tuning import jobs

PROBLEM = package.Problem(heads=2, kv_heads=1, seqlen_q=40, head_dim=16, causal=True)
PINS = {"family": "mma", "block_m": 32, "block_n": 32, "warps": 2}
BARRIER = "__syncthreads();  // O is about to overwrite"
STORE = "*(uint4*)(out + column) = x;"


def write(old="", new="", problem=PROBLEM, gpu="a100", pins=PINS):
    """Returns the line of the edit."""
    source = variants(problem.rounded_up(), GPUS[gpu], pins)[0].source
    assert old in source
    Path("k.cu").write_text(source.replace(old, new, 1))
    return source[: source.index(old)].count("\n") + 1


def load(problem=PROBLEM, **options):
    return package.load(problem, **{"source": "k.cu", **options})


def test_an_edit_is_verified_with_no_other_option_and_then_runs(flashgen, caches, monkeypatch):
    options = "--heads 2 --seqlen 40 --head-dim 16 --causal --set family=mma,block_m=32,block_n=32"
    assert flashgen(f"inspect {options} -o k.cu").status == 0
    edited = Path("k.cu").read_text().replace("> 8.f", "> 4.f")
    assert edited != Path("k.cu").read_text()
    Path("k.cu").write_bytes(b"\xef\xbb\xbf" + edited.replace("\n", "\r\n").encode())

    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:t4")
    result = flashgen("verify --source k.cu --json")
    (check,) = result.json
    assert (check["passed"], check["level"], check["device"], check["timing"]) == (True, "full", "emu:a100", None)
    assert "k.cu is for sm_80" in result.err

    kernel = load(device="emu:a100")
    assert (kernel.origin, kernel.source, kernel.config) == ("pinned", edited, check["config"])
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 40, 2, 16)).astype(np.float16)
    np.testing.assert_allclose(kernel(q, k[:, :, :1], v[:, :, :1])[0, 0], v[0, 0, [0, 0]], atol=1e-3)
    assert caches[0].winners("*/*") == [] and len(list(caches[0].built_configs("sm_80"))) == 1


def test_a_race_is_placed_at_its_line_and_nothing_takes_over(flashgen):
    line = write("__syncwarp();  // Each lane now reads", "//")
    status, out, err = flashgen("verify --source k.cu")
    lines = [int(number) for number in re.findall(r"k\.cu:(\d+)", out)]
    assert status == 1 and out.startswith("FAILED") and "race" in out and "k.cu failed the correctness check" in err
    assert any(line < number < line + 12 for number in lines) and " line " not in out
    with pytest.raises(KernelError, match=r"k\.cu failed its check .* race: .* k\.cu:\d+"):
        load()


def test_a_stray_access_is_placed_at_its_line_before_first_use(flashgen):
    line = write(STORE, STORE.replace("column", "column + (1 << 28)"))
    with pytest.raises(KernelError, match=rf"k\.cu:{line} `.*1 << 28"):
        load()


def test_a_compile_error_is_placed_at_its_line(flashgen):
    line = write(STORE, "nonsense = x;")
    status, _, err = flashgen("verify --source k.cu")
    assert status == 1 and f'k.cu:{line}: error: identifier "nonsense" is undefined' in err
    line = write("ex2.approx", "ex2.aprox")
    with pytest.raises(CompileError, match=f"k.cu:{line}: ptxas error .*aprox"):
        load()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("// fp16-d16-causal;", "// a note:", "k.cu does not say which kernel it is"),
        ("BLOCK_N = 32", "BLOCK_N = 64", "k.cu:{line}: BLOCK_N is 64 where flashgen wrote 32"),
        ("THREADS = 64", "THREADS=128", "k.cu:{line}: THREADS is 128"),
        ("block_n=32", "block_n=64", "BLOCK_N is 32 where flashgen wrote 64"),
        ("block_n=32", "block_n=33", "block_n=33 is out of range"),
        ("block_n=32", "block_z=32", "block_z=32 is out of range"),
        ("struct Params {", "struct Params { int mine;", "k.cu:{line}: struct Params, or a struct in it, is not as"),
        ("i64 batch, row, head;", "int batch, row, head;", "struct Params, or a struct in it, is not as"),
        ("using i64 = long long;", "using i64 = int;", "takes other parameters"),
        ("attention_forward", "mine", 'no extern "C" kernel named attention_forward'),
        ("(const Params p) {", "(const Params p, int more) {", "attention_forward takes other parameters"),
        ("; sm_80", "; sm_87", "sm_87, which is not emulated"),
        ("// fp16-d16", "// fp64-d16", "fp64-d16-causal names no class"),
    ],
)
def test_an_edit_that_the_launch_cannot_follow_is_refused(flashgen, old, new, words):
    line = write(old, new)
    status, out, err = flashgen("verify --source k.cu")
    assert (status, out) == (2, "") and words.format(line=line) in err


def test_a_file_for_something_else_is_refused(flashgen):
    write()
    for options, words in {
        "--device emu:h100": "k.cu is for sm_80, and NVIDIA H100 80GB HBM3 is sm_90a",
        "--head-dim 32": "is a kernel for fp16-d16-causal, and the problem is fp16-d32-causal",
        "--set block_m=64": "block_m is compiled into k.cu",
        "--all": "leave out --source or --all",
    }.items():
        status, _, err = flashgen(f"verify --source k.cu {options}")
        assert status == 2 and words in err
    with pytest.raises(ArgumentError, match="the problem is fp16-d16-full"):
        load(dataclasses.replace(PROBLEM, causal=False))
    Path("k.cubin").write_bytes(bytes(range(256)))
    text = Path("k.cu").read_text()
    for source, words in [
        ("no.cu", "No such file"),
        (".", "directory"),
        (text, "not a path"),
        (5, "path of a"),
        ("k.cubin", "a NUL byte"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            load(source=source)


def test_comments_spacing_and_encoding_are_the_users_own(flashgen):
    write("struct Params {", "/* BLOCK_N = 1; */\nconstexpr int MINE = 3;\nstruct  Params\n{ // é\n")
    text = Path("k.cu").read_text()
    Path("k.cu").write_text("// a licence\n" + text, encoding="utf-16", newline="\r\n")
    edit = EditedSource.read("k.cu")
    assert edit.text == "// a licence\n" + text and PINS.items() <= edit.variant(PROBLEM, GPUS["a100"]).config.items()


@pytest.mark.parametrize("width", [40, 80, 400])
def test_a_formatter_may_reflow_the_first_comment(flashgen, width):
    write()
    before = EditedSource.read("k.cu")
    comment, code = re.fullmatch(r"((?://[^\n]*\n)+)(.*)", before.text, re.DOTALL).groups()
    lines = textwrap.wrap(" ".join(comment.replace("//", "").split()), width, break_on_hyphens=False)
    Path("k.cu").write_text("".join(f"// {line}\t\n" for line in lines) + code)
    after = EditedSource.read("k.cu")
    assert dataclasses.replace(after, text=before.text) == before
    assert after.variant(PROBLEM, GPUS["a100"]).edit.info == before.variant(PROBLEM, GPUS["a100"]).edit.info


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "bf16", "head_dim": 20, "value_dim": 40, "mask": "bias", "window": (3, 4), "softcap": 2},
        {"kvcache": True, "page_size": 24, "heads": 7, "alibi": True, "sinks": True},
        {"varlen": True, "dtype": "fp8", "causal": False},
        {"backward": True, "varlen": True, "sinks": True},
        {"backward": True, "mask": "bool"},
    ],
    ids=str,
)
def test_every_source_names_its_own_variant(flashgen, fields):
    problem, gpu = dataclasses.replace(PROBLEM, **fields), GPUS["h100"]
    for family in families(problem.spec, gpu):
        write(problem=problem, gpu="h100", pins={"family": family, "block_m": 64, "block_n": 64})
        edit = EditedSource.read("k.cu")
        (implied,) = problems_for(edit, ProblemOptions(), gpu)
        for each in implied, problem:
            assert stored_variant(each, gpu, edit.variant(each, gpu).config).source == edit.text
        if 3 in edit.variant(problem, gpu).split_counts:
            assert edit.variant(problem, gpu, {"splits": 3}).splits == 3


def test_either_list_of_head_counts_follows_the_files_group(flashgen):
    write(problem=dataclasses.replace(PROBLEM, heads=4, kvcache=True))
    for options in ProblemOptions(heads="4,8"), ProblemOptions(kv_heads="1,2"):
        problems = problems_for(EditedSource.read("k.cu"), options, GPUS["a100"])
        assert [(problem.heads, problem.kv_heads) for problem in problems] == [(4, 1), (8, 2)]


def test_verify_builds_an_edit_for_a_strict_process(flashgen, passing_check, monkeypatch):
    monkeypatch.setenv("FLASHGEN_STRICT", "1")
    write()
    with pytest.raises(CacheError, match=r"no build of k\.cu as it is now.*run `flashgen cache build"):
        load()
    assert flashgen("verify --source k.cu").status == 0
    assert load().origin == "pinned"


def test_a_source_from_the_cache_loads(flashgen, caches, monkeypatch):
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    original = package.load(PROBLEM, config=PINS)
    (stored,) = caches[0].path.glob("kernels/mma-*.cu")
    assert load(source=stored).cubin == original.cubin
    assert load(source=stored, cache=Cache(caches[0].path, strict=True)).config == original.config
    stored.write_text(edited := stored.read_text() + "// mine\n")
    status, _, err = flashgen(f"verify --source {stored}")
    assert status == 2 and "move it to another folder" in err and stored.read_text() == edited


@pytest.mark.slow
@on_standin(gpu="a100", l2_bytes=4096)
def test_on_a_gpu_the_emulator_goes_first_and_the_edit_is_timed_beside_the_original(tmp_path):
    def verify(*options):
        with contextlib.chdir(tmp_path), contextlib.redirect_stdout(io.StringIO()) as out:
            return cli.run(["verify", "--source", "k.cu", "--heads", "1", "--seqlen", "40", *options]), out.getvalue()

    timer.time_finalists, verdicts.run_check = jobs.time_finalists, jobs.run_check
    with contextlib.chdir(tmp_path):
        write(BARRIER, f"for (int i = 0; i < 50; ++i) {BARRIER}")  # the stand-in's clock counts instructions
    status, out = verify("--json")
    emulated, real = json.loads(out)
    assert (status, emulated["on"], real["on"], real["device"]) == (0, "emulator", "hardware", "cuda:0")
    assert real["timing"]["edited_ms"] > real["timing"]["original_ms"]
    assert re.search(r"original .*\(measured\)\n +edited .*\(measured\): 1\.\d+ times as long\n", verify()[1])

    with contextlib.chdir(tmp_path):
        write("__syncwarp();  // Each lane now reads", "//")
    status, out = verify("--json")
    assert status == 1 and [check["on"] for check in json.loads(out)] == ["emulator"]

    with contextlib.chdir(tmp_path):
        write(BARRIER, f'asm volatile("pmevent 1;"); {BARRIER}')  # the emulator does not know it, so the GPU judges
    # The stand-in driver runs on the emulator too, so the GPU's verdict is supplied.
    on_emulator, on_gpu = checking.verify, checking.Verdict(False, "full", "hardware", reason="from the GPU")
    checking.verify = lambda *given, **options: on_gpu if given[2].has_clock else on_emulator(*given, **options)
    (check,) = json.loads(verify("--json")[1])
    assert (check["on"], check["reason"]) == ("hardware", "from the GPU")


def test_inspect_keeps_the_edits_of_a_file_that_it_overwrites(flashgen):
    command = "inspect --heads 2 --kv-heads 1 --seqlen 40 --head-dim 16 --causal --set block_m=32,block_n=32 -o k.cu"
    write(gpu="t4")
    assert flashgen(command).status == 0
    assert not list(Path().glob("*.bak"))

    for number, edit in enumerate(("first", "second"), 1):
        write(STORE, f"{STORE}  // {edit} edit")
        assert f"k.cu.{number}.bak" in flashgen(command).err
        assert " edit" not in Path("k.cu").read_text()
    assert "first edit" in Path("k.cu.1.bak").read_text() and "second edit" in Path("k.cu.2.bak").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "options"), [("b200", "--causal"), ("b300", ""), ("b200", "--backward")])
def test_an_edited_tcgen05_source_verifies_loads_and_exports(flashgen, gpu, options):
    sizes = f"--batch 2 --heads 2 --kv-heads 1 --head-dim 16 --seqlen 140 {options}"
    assert flashgen(f"inspect {sizes} --set family=tcgen05 --device emu:{gpu} -o k.cu").status == 0
    Path("k.cu").write_text(at_start_of_kernels(Path("k.cu").read_text(), 'asm volatile("// my edit");'))
    assert flashgen("verify --source k.cu --json").json[0]["passed"]  # the file alone names its GPU
    about = flashgen(f"export --name attn -o out --source k.cu {sizes} --json").json
    kernel = package.load(package.Problem(**about["problem"]), source="k.cu", device=f"emu:{gpu}")
    assert about["target"] == GPUS[gpu].specific_target and "my edit" in kernel.ptx
    assert_example_gives_pythons_bits(kernel, Path("out").resolve(), "attn", environment_for_c(gpu=gpu))
