"""A B200 or a B300 has two targets: the plain one of `mma` and the copies, and that of `tcgen05`."""

import json
import shutil
from pathlib import Path

import pytest

import flashgen as package
from flashgen.cache import Cache
from flashgen.gpus import GPUS
from flashgen.runtime.selection import look_up
from tests.cli.conftest import caches, flashgen, passing_check  # noqa: F401
from tests.release.fixtures import unpack
from tests.release.reference import check_call

# Version 0.1 wrote these with `flashgen tune --trials 1`, once a B300 had been added to its table of GPUs.
RELEASED = Path(__file__).parent / "released_winners"
SIZES = "--heads 2 --kv-heads 1 --seqlen 32 --head-dim 64 --dtype bf16 --causal"


def built(cache):
    """Returns the name and the target of each binary."""
    return sorted(tuple(path.name.split("-")[:2]) for path in cache.path.glob("kernels/*.cubin"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_record_still_gives_its_kernel_with_the_plain_target(path, caches):  # noqa: F811
    shutil.copytree(RELEASED, caches[0].path / "winners")
    record, name = json.loads(path.read_text()), path.parent.name.partition("-")[0]
    choice = look_up(package.Problem(**record["problem"]), GPUS[name], caches[0])
    assert choice.origin == "estimated" and record["config"].items() <= choice.variant.config.items()
    assert built(caches[0]) == [("mma", {"b200": "sm_100", "b300": "sm_103"}[name])]


@pytest.mark.parametrize("name", ["mma-b200", pytest.param("mma-backward-b200", marks=pytest.mark.slow)])
def test_a_released_source_for_a_b300_runs_and_exports(name, flashgen):  # noqa: F811
    """Version 0.1 wrote the same text for both GPUs, apart from the target."""
    unpack("0.1.0", "sources", f"{name}/")
    Path("k.cu").write_text(Path("k.cu").read_text().replace("; sm_100\n", "; sm_103\n"))
    case = json.loads(Path("case.json").read_text())
    about = flashgen(f"export --name attn -o attn --source k.cu --json {case['options'].replace('b200', 'b300')}").json
    assert (about["target"], about["config"]["family"], about["check"]["passed"]) == ("sm_103", "mma", True)
    kernel = package.load(package.Problem(**case["problem"]), source="k.cu", device="emu:b300")
    assert ".target sm_103\n" in kernel.ptx and case["mark"] in kernel.ptx
    check_call(kernel)


def test_a_winner_with_its_own_target_is_built_moved_and_kept(flashgen, caches, passing_check, tmp_path):  # noqa: F811
    wanted = [("copy", "sm_100"), ("tcgen05", "sm_100a")]
    (record,) = flashgen(f"tune {SIZES} --trials 1 --device emu:b200 --json").json
    assert built(caches[0]) == wanted

    assert "nothing to export" in flashgen("cache export b300.zip --device emu:b300").err
    assert flashgen("cache export b200.zip --device emu:b200 --json").json["kernels"] == 2
    assert flashgen("cache import b200.zip --device emu:b200 --cache there").status == 0
    there = Cache(tmp_path / "there", strict=True)
    assert flashgen("cache build --cache there").status == 0
    assert flashgen("cache prune --kernels --cache there --json").json == []
    assert built(there) == wanted

    shutil.rmtree(there.path / "winners")  # a strict process then takes any kernel that was built for the class
    longer = package.Problem(**record["problem"] | {"seqlen_q": 8192, "seqlen_k": 8192})
    assert look_up(longer, GPUS["b200"], there).binary.checksum == record["cubin_sha256"]
