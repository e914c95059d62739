"""An edited source is launched from what it states, whatever today's families would do."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

import flashgen as package
from flashgen.compiler import Binary
from flashgen.errors import ArgumentError, KernelError
from flashgen.export import bundle
from flashgen.gpus import GPUS, Gpu
from flashgen.kernels import families, splitting, variants
from flashgen.kernels.edited import EditedSource
from flashgen.kernels.hopper import HopperVariant
from flashgen.kernels.launch_info import LaunchInfo, head_checksum
from flashgen.kernels.params import Line, Params
from flashgen.kernels.space import BACKWARD_FAMILIES, FAMILIES
from tests.release.fixtures import files, unpack
from tests.release.reference import check_call

PROBLEM = package.Problem(heads=2, kv_heads=1, seqlen_q=40, head_dim=16, causal=True)
EXPORT = "export --name attn -o attn --source k.cu --json"


def future_of(family):
    """The family after its template has changed in every way that a source must outlive."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Future(family):
        new_knob: int

        @classmethod
        def space_for(cls, spec):
            return {**family.space_for(spec), "block_n": (256,), "new_knob": (1, 2)}

        @property
        def params(self):
            """The last line is removed, the others are reversed, and two are added."""
            lines = Line("int", "new_number"), *super().params.lines[-2::-1], Line("float*", "new_buffer")
            return Params(tuple(sorted(lines, key=lambda line: not line.type.endswith("*"))))

        @property
        def layouts(self):
            return {name: tile._replace(rows=8, cut=16) for name, tile in super().layouts.items()}

        shared_bytes = property(lambda self: 1024)
        target = property(lambda self: self.gpu.target)
        source = property(lambda self: pytest.fail("today's template was rendered"))
        dq_floats = stats_bytes = dq_writers = property(lambda self: 1)

    return Future


@pytest.fixture
def change_the_templates(monkeypatch):
    def change():
        for table in FAMILIES, BACKWARD_FAMILIES:
            for name, family in table.items():
                monkeypatch.setitem(table, name, future_of(family))
        monkeypatch.setattr(Gpu, "target", Gpu.specific_target)

    return change


def write_today(problem=PROBLEM, gpu="a100"):
    source = variants(problem, GPUS[gpu], {"family": "mma", "block_m": 32, "block_n": 32})[0].source
    Path("k.cu").write_text(source)
    return source


def launcher(variant, problem):
    """The exported launcher spells out every grid, parameter, tensor map and scratch size, for all sizes."""
    binary = Binary("", "", "", b"", "")
    return bundle("attn", variant, problem, binary, binary)["attn.c"]


@pytest.mark.parametrize(
    ("fields", "pins"),
    [
        ({"head_dim": 96, "value_dim": 64, "causal": False}, {"family": "wgmma", "cluster": 2}),
        ({"varlen": True, "softcap": 3, "sinks": True}, {}),
        ({"dtype": "fp8", "kvcache": True, "page_size": 8}, {}),
        ({"varlen": True, "page_size": 1, "seqlen_k": 4096}, {}),
        ({"seqlen_q": 4, "seqlen_k": 4096, "mask": "bool"}, {}),
        ({"kvcache": True, "page_size": 16, "seqlen_k": 4096, "batch_invariant": True}, {}),
        ({"kvcache": True, "head_dim": 576, "value_dim": 512, "shared_kv": True}, {"family": "wgmma"}),
        ({"backward": True, "head_dim": 72, "mask": "bias"}, {}),
    ],
    ids=str,
)
def test_an_unedited_source_is_launched_as_its_variant_is(fields, pins, tmp_path):
    problem, gpu = dataclasses.replace(PROBLEM, **fields), GPUS["h100"]
    for family in [pins["family"]] if pins else families(problem.spec, gpu):
        original = variants(problem, gpu, {"family": family, "block_m": 64, "block_n": 64, **pins})[0]
        Path(tmp_path, "k.cu").write_text(original.source)
        edited = EditedSource.read(tmp_path / "k.cu").variant(problem, gpu, original.config)
        assert launcher(edited, problem) == launcher(original, problem)


@pytest.mark.parametrize(
    ("fields", "pins"),
    [
        ({"head_dim": 192, "value_dim": 128, "causal": False}, {"cluster": 2}),
        ({"dtype": "fp8", "varlen": True, "page_size": 16, "seqlen_k": 4096}, {}),
        ({"kvcache": True, "page_size": 1, "kv_dtype": "fp8", "seqlen_k": 4096}, {}),
        ({"backward": True, "head_dim": 72, "mask": "bias"}, {}),
    ],
    ids=str,
)
def test_so_is_an_unedited_tcgen05_source(fields, pins, tmp_path):
    problem, gpu = dataclasses.replace(PROBLEM, **fields), GPUS["b200"]
    original = variants(problem, gpu, {"family": "tcgen05", **pins})[0]
    Path(tmp_path, "k.cu").write_text(original.source)
    edited = EditedSource.read(tmp_path / "k.cu").variant(problem, gpu, original.config)
    assert launcher(edited, problem) == launcher(original, problem)


@pytest.mark.parametrize("name", ["mma-backward", "simt-kvcache", "wgmma-backward", "wgmma-cluster", "wgmma-fp8"])
def test_later_templates_do_not_change_the_launch_of_a_released_source(name, tmp_path, change_the_templates):
    released = files("0.1.0", "sources")
    Path(tmp_path, "k.cu").write_bytes(released[f"{name}/k.cu"])
    case, edit = json.loads(released[f"{name}/case.json"]), EditedSource.read(tmp_path / "k.cu")
    problem, gpu = package.Problem(**case["problem"]), GPUS[case["gpu"]]

    def launch():
        return launcher(edit.variant(problem, gpu, case["pins"]), problem)

    before = launch()
    change_the_templates()
    assert launch() == before


def test_later_balancing_does_not_change_the_launch_of_a_source(tmp_path, change_the_templates, monkeypatch):
    problem, gpu = dataclasses.replace(PROBLEM, varlen=True, page_size=16, seqlen_k=4096), GPUS["h100"]
    original = variants(problem, gpu, {"family": "wgmma", "block_m": 64, "block_n": 64})[0]
    Path(tmp_path, "k.cu").write_text(original.source)
    edit, before = EditedSource.read(tmp_path / "k.cu"), launcher(original, problem)
    change_the_templates()
    monkeypatch.setattr(splitting, "balancing", lambda spec: splitting.Balancing(5, 7, 64, 32))
    monkeypatch.setattr(HopperVariant, "mapped", ())
    assert original.balances and launcher(edit.variant(problem, gpu, {"splits": original.splits}), problem) == before


@pytest.mark.parametrize("written", ["by the release", "today"])
def test_a_source_loads_and_exports_after_the_templates_change(written, flashgen, passing_check, change_the_templates):
    unpack("0.1.0", "sources", "mma-b200/")
    case = json.loads(Path("case.json").read_text())
    problem = package.Problem(**case["problem"])
    if written == "today":
        write_today(problem, "b200")
    before = flashgen(f"{EXPORT} {case['options']}").json, Path("attn/attn.c").read_text()

    change_the_templates()
    kernel = package.load(problem, source="k.cu", device="emu:b200")
    assert re.search(r"\.target sm_100\b", kernel.ptx) and kernel.config["block_n"] == 32
    check_call(kernel)
    after = flashgen(f"{EXPORT} {case['options']}").json
    assert (after["target"], after["config"]) == ("sm_100", {**before[0]["config"], "new_knob": 1})
    assert Path("attn/attn.c").read_text().replace("sm_100a", "sm_100") == before[1]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("*dq_sums;", "*my_sums;", "k.cu:{line}: struct Params, or"),
        ("float scale;", "int scale;", "k.cu:{line}: struct Params, or"),
        ("i64 batch, row, head;", "i64 row, batch, head;", "k.cu:{line}: struct Params, or"),
        ("STAGES = 2;", "STAGES = 1;", "STAGES is 1 where flashgen wrote 2"),
        (" warps=4", "", "its first comment is not as"),
        (" warps=4", " warps=0", "its first comment is not as"),
        ("; mma ", "; mmx ", "no kernel family 'mmx'"),
    ],
)
def test_a_released_source_whose_launch_was_broken_is_refused(flashgen, old, new, words):
    source = files("0.1.0", "sources")["mma-backward/k.cu"].decode()
    assert old in source
    Path("k.cu").write_text(source.replace(old, new, 1))
    status, _, err = flashgen("verify --source k.cu")
    assert status == 2 and words.format(line=source.split("\n").index("struct Params {") + 1) in err


def test_a_pass_does_not_speak_for_the_same_cubin_under_another_class(flashgen):
    unpack("0.1.0", "sources", "simt/")
    problem = package.Problem(**json.loads(Path("case.json").read_text())["problem"])
    passed = package.load(problem, source="k.cu", device="emu:t4")
    Path("k.cu").write_text(passed.source.replace("-full-", "-causal-", 1))
    with pytest.raises(KernelError, match="wrong result"):
        package.load(dataclasses.replace(problem, causal=True), source="k.cu", device="emu:t4")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("smem_bytes=", "smem_bytes=1", "its first comment is not as"),
        ("-causal;", "-full;", "its first comment is not as"),
        ("checksums ", "", "its first comment is not as"),
        ("SMEM_BYTES = ", "SMEM_BYTES = 1", "where the launch has"),
        ("launch v2", "launch v3", "written by a newer flashgen"),
    ],
)
def test_a_changed_launch_comment_is_refused(flashgen, old, new, words):
    Path("k.cu").write_text(write_today().replace(old, new, 1))
    status, _, err = flashgen("verify --source k.cu")
    assert status == 2 and words in err


@pytest.mark.parametrize(
    "figures",
    [{"threads": 2048}, {"smem_bytes": 0}, {"smem_bytes": 200_000}, {"alignment": 3}, {"dq_accum_floats": 10**8}],
    ids=str,
)
def test_the_stated_figures_are_bounded_even_with_a_right_checksum(flashgen, figures):
    variant = variants(PROBLEM, GPUS["a100"], {"family": "simt"})[0]
    info = str(LaunchInfo.of(variant)._replace(**figures))
    stated = f"launch v2: {info}; checksums {head_checksum(variant.summary, info)}"
    Path("k.cu").write_text(re.sub(r"launch v2:.*?checksums \w+", stated, variant.source, count=1, flags=re.DOTALL))
    with pytest.raises(ArgumentError, match=r"first comment is not as|more shared memory"):
        EditedSource.read("k.cu").variant(PROBLEM, GPUS["a100"])
