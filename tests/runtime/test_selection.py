"""Which kernel a call gets, and the check before its first use."""

import dataclasses
import itertools
import sys

import numpy as np
import pytest

import flashgen
from flashgen.cache import Cache, store
from flashgen.checking import CHECK_VERSION, Verdict, stored_verdict, verdicts
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, CacheError, FlashgenWarning, KernelError
from flashgen.runtime import selection
from flashgen.runtime.selection import choose, look_up
from tests.cache.records import GPU, PROBLEM, config, empty_caches, only, truncate, winner
from tests.standin import on_standin
from tests.tuning.faults import compile_with_fault

pytestmark = pytest.mark.filterwarnings("error")
DEVICE = "emu:a100"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return empty_caches(tmp_path, monkeypatch)[0]


@pytest.fixture
def checks(monkeypatch):
    """The family of each kernel that goes through the correctness check."""
    families = []

    def verify(worker, cache, device, variant, *rest):
        families.append(variant.family)
        return verdicts.verify(worker, cache, device, variant, *rest)

    monkeypatch.setattr(selection, "verify", verify)
    return families


def load_afresh(cache, problem=PROBLEM, **options):
    """As a new process would."""
    selection.REGISTRY.choices.clear()
    selection.REGISTRY.verdicts.clear()
    return flashgen.load(problem, device=DEVICE, cache=cache, **options)


def plant(monkeypatch, fault, marker="mma.sync"):
    def compile_badly(source, target):
        return compile_with_fault(fault, source, target) if marker in source else compile_source(source, target)

    monkeypatch.setattr(store, "compile_source", compile_badly)


def computes(kernel):
    ones = np.ones((1, 5, 1, 16), np.float16)
    return (kernel(ones, ones, 3 * ones) == 3).all()


def test_each_better_record_takes_over_at_once(tmp_path, monkeypatch, unverified):
    cache, shipped = empty_caches(tmp_path, monkeypatch)
    assert flashgen.load(PROBLEM, device=DEVICE, cache=cache).origin == "default"
    assert list(cache.path.rglob("*.cubin"))
    for place, record in [
        (shipped, winner(origin="estimated", block_n=16)),
        (cache, winner(origin="estimated", block_n=32)),
        (shipped, winner(dataclasses.replace(PROBLEM, batch=2), block_n=16)),
        (cache, winner(block_n=32)),
    ]:
        place.store_winner(record)
        kernel = flashgen.load(PROBLEM, device=DEVICE, cache=cache)
        assert (kernel.origin, kernel.config) == (record.origin, record.config)
    pinned = flashgen.load(PROBLEM, device=DEVICE, cache=cache, config=config(16))
    assert (pinned.origin, pinned.config) == ("pinned", config(16))


def test_the_choice_is_remembered_for_the_bucket(cache, unverified):
    first = choose(PROBLEM, open_device(DEVICE), cache)
    assert choose(dataclasses.replace(PROBLEM, seqlen_q=256), open_device(DEVICE), cache) is first


def test_a_record_opens_when_a_knob_is_gone_or_new(cache):
    cache.store_winner(winner(config={"family": "mma", "block_m": 32, "block_n": 32, "retired": 3}))
    choice = look_up(PROBLEM, GPU, cache)
    assert (choice.origin, choice.variant.config) == ("measured", config(32))


@pytest.mark.parametrize("knobs", [{"family": "retired"}, {"family": "mma", "block_m": 33}])
def test_a_record_that_names_no_kernel_gives_way_to_the_next(cache, knobs):
    cache.store_winner(winner(config=knobs))
    cache.store_winner(winner(origin="estimated"))
    assert look_up(PROBLEM, GPU, cache).origin == "estimated"


def test_a_damaged_cubin_is_rebuilt_from_its_record(cache, unverified):
    cache.store_winner(winner(cubin_sha256="of an older template"))
    cubin = load_afresh(cache).cubin
    truncate(only(cache.path, "mma-*.cubin"))
    with pytest.warns(FlashgenWarning, match="damaged"):
        kernel = load_afresh(cache)
    assert (kernel.origin, kernel.cubin) == ("measured", cubin)
    assert computes(kernel)


def test_strict_takes_any_built_kernel_of_the_class_and_no_other(cache, unverified):
    load_afresh(cache, config=config(16))
    cache.store_winner(winner(block_n=32))
    strict = Cache(cache.path, strict=True)
    assert load_afresh(strict).config == config(16)
    with pytest.raises(CacheError, match=r"FLASHGEN_STRICT.*bf16.*flashgen tune"):
        load_afresh(strict, dataclasses.replace(PROBLEM, dtype="bf16"))
    with pytest.raises(CacheError, match="block_n"):
        load_afresh(strict, config={"block_n": 32})


def test_the_check_runs_once_and_is_recorded(cache, checks, monkeypatch):
    cache.store_winner(winner())
    load_afresh(cache)
    load_afresh(cache)
    assert checks == ["mma"]
    verdict = stored_verdict(cache, open_device(DEVICE), look_up(PROBLEM, GPU, cache).binary)
    assert (verdict.passed, verdict.level, verdict.on) == (True, "short", "emulator")
    truncate(only(cache.path, "*.emulator"))
    load_afresh(cache)
    assert checks == ["mma", "mma"]


def test_a_record_vouches_only_for_its_own_bytes_and_todays_gate(cache, monkeypatch):
    checked = []
    monkeypatch.setattr(selection, "verify", lambda *given: checked.append(given) or Verdict(True, "short", "emulator"))
    checksum = look_up(PROBLEM, GPU, cache, config()).binary.checksum
    for sha256, gate, total in [(checksum, CHECK_VERSION, 0), ("stale", CHECK_VERSION, 1), (checksum, 0, 2)]:
        cache.store_winner(winner(cubin_sha256=sha256, check={"on": "emulator", "gate": gate}))
        load_afresh(cache)
        assert len(checked) == total


@pytest.mark.parametrize(("fault", "words"), [("wrong", "wrong result"), ("crash", "bounds"), ("hang", "hang")])
def test_simt_takes_over_from_a_kernel_that_fails(cache, checks, monkeypatch, fault, words):
    cache.store_winner(winner())
    plant(monkeypatch, fault)
    limits = itertools.chain([1 if fault == "hang" else 300], itertools.repeat(300))
    monkeypatch.setattr(verdicts, "deadline", lambda *given: next(limits))
    with pytest.warns(FlashgenWarning, match=f"{words}.*simt family takes over"):
        kernel = load_afresh(cache)
    assert (kernel.config["family"], checks) == ("simt", ["mma", "simt"])
    assert computes(kernel)
    verdict = stored_verdict(cache, open_device(DEVICE), look_up(PROBLEM, GPU, cache).binary)
    assert verdict is None if fault == "hang" else not verdict.passed


def test_a_call_raises_when_no_kernel_is_left(cache, checks, monkeypatch):
    cache.store_winner(winner())
    plant(monkeypatch, "wrong", marker="")
    for _ in range(2):
        with pytest.raises(KernelError, match=r"`mma .*`simt .*No other kernel.*doctor --report"):
            load_afresh(cache)
    assert checks == ["mma", "simt"]


def test_a_check_that_cannot_start_is_only_a_warning(cache, monkeypatch, tmp_path):
    cache.store_winner(winner())
    with pytest.warns(FlashgenWarning, match="without its first check.*graph is being captured"):
        assert choose(PROBLEM, open_device(DEVICE), cache, capturing=True).origin == "measured"
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.warns(FlashgenWarning, match="without its first check.*could not start"):
        assert computes(load_afresh(cache))
    assert not (cache.path / "checks").exists()


def test_a_check_that_gave_way_to_a_capture_runs_after_it(cache, checks):
    with pytest.warns(FlashgenWarning, match="being captured"):
        choose(PROBLEM, open_device(DEVICE), cache, config(), capturing=True)
    assert checks == []
    choose(PROBLEM, open_device(DEVICE), cache, config())
    assert checks == ["mma"]


def test_the_check_can_be_switched_off(cache, checks, monkeypatch):
    cache.store_winner(winner())
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    assert (load_afresh(cache).origin, checks) == ("measured", [])
    monkeypatch.setenv("FLASHGEN_VERIFY", "perhaps")
    with pytest.raises(ArgumentError, match="1 or 0"):
        load_afresh(cache)


def test_a_stored_failure_counts_when_the_check_is_off(cache, checks, unverified):
    cache.store_winner(winner())
    failure = dataclasses.asdict(Verdict(False, "short", "emulator", reason="wrong result"))
    cache.store_check(look_up(PROBLEM, GPU, cache).binary, GPU, "emulator", failure)
    with pytest.warns(FlashgenWarning, match="wrong result"):
        assert (load_afresh(cache).config["family"], checks) == ("simt", [])


def test_load_leaves_the_copy_kernels_for_a_strict_process_and_does_not_need_them(cache, unverified):
    strict = Cache(cache.path, strict=True)
    look_up(PROBLEM, GPU, cache, config())
    assert load_afresh(strict).config == config()
    with pytest.raises(CacheError):
        selection.copy_binary(open_device(DEVICE), strict)
    load_afresh(cache, config=config())
    assert selection.copy_binary(open_device(DEVICE), strict).cubin


def test_a_cache_that_cannot_exist_still_computes(tmp_path, checks):
    (tmp_path / "file").touch()
    with pytest.warns(FlashgenWarning, match="cannot write to the cache"):
        assert computes(load_afresh(tmp_path / "file" / "cache", config=config()))
        flashgen.load(
            dataclasses.replace(PROBLEM, batch=64), device=DEVICE, cache=tmp_path / "file" / "cache", config=config()
        )
    assert checks == ["mma"]  # another bucket, and the same binary


@on_standin(verify=True)
def test_a_pass_on_the_emulator_does_not_vouch_for_hardware(tmp_path):
    cache, device = Cache(tmp_path), open_device("cuda:0")
    binary = look_up(PROBLEM, GPU, cache, config()).binary
    cache.store_winner(winner(cubin_sha256=binary.checksum, check={"on": "emulator", "gate": CHECK_VERSION}))
    cache.store_check(binary, GPU, "emulator", dataclasses.asdict(Verdict(True, "full", "emulator")))
    assert stored_verdict(cache, device, binary) is None
    assert choose(PROBLEM, device, cache).binary == binary
    assert stored_verdict(cache, device, binary).on == "hardware"


def test_a_record_for_a_separate_v_serves_a_shared_one_unless_that_has_its_own(tmp_path, monkeypatch, unverified):
    cache, shipped = empty_caches(tmp_path, monkeypatch)
    separate = dataclasses.replace(PROBLEM, value_dim=8)
    shared = dataclasses.replace(separate, shared_kv=True)
    monkeypatch.setattr(selection, "choose", lambda problem, *given, capturing: problem)
    for place, problem, expected in (shipped, separate, shared), (cache, separate, separate), (cache, shared, shared):
        place.store_winner(winner(problem, origin="estimated"))
        assert selection.choose_for_call(shared, open_device(DEVICE), cache, False) == expected


def test_mma_takes_over_from_a_tcgen05_kernel_that_fails(cache, checks, monkeypatch):
    plant(monkeypatch, "wrong", marker="tcgen05.mma")
    problem = dataclasses.replace(PROBLEM, heads=32, kv_heads=32, seqlen_q=4096, seqlen_k=4096)
    with pytest.warns(FlashgenWarning, match="`tcgen05 .*wrong result.*mma family takes over"):
        kernel = flashgen.load(problem, device="emu:b200", cache=cache)
    assert (kernel.config["family"], checks) == ("mma", ["tcgen05", "mma"])
    assert ".target sm_100\n" in kernel.ptx and computes(kernel)
