"""What counts against a kernel, and for how long. The worker is real, and it runs the short check."""

import dataclasses
import os
import signal
from pathlib import Path

import pytest

import flashgen
from flashgen import cli
from flashgen.checking import CHECK_VERSION, stored_verdict, verdicts
from flashgen.devices import open_device
from flashgen.errors import DeviceError, FlashgenWarning, KernelError
from flashgen.runtime.selection import look_up
from flashgen.tuning import SearchPlan, relay
from tests.cache.records import GPU, PROBLEM, empty_caches
from tests.tuning import jobs

pytestmark = pytest.mark.filterwarnings("error")

OPTIONS = ["--heads", "3", "--seqlen", "200", "--head-dim", "16", "--device", "emu:a100"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    cache = empty_caches(tmp_path, monkeypatch)[0]
    monkeypatch.setenv("FLASHGEN_CACHE", str(cache.path))
    monkeypatch.setenv("ACCIDENTS", str(tmp_path))
    monkeypatch.setattr(verdicts, "run_check", check_with_accidents)
    return cache


def check_with_accidents(*arguments):
    """Each file that is named for an accident makes it happen once."""
    for path in Path(os.environ["ACCIDENTS"]).glob("*.accident"):
        path.unlink()
        if path.name.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        raise DeviceError("cuStreamSynchronize failed with CUDA_ERROR_ECC_UNCORRECTABLE")
    return jobs.run_check(*arguments)


def tune():
    return flashgen.tune(PROBLEM, device="emu:a100", trials=1)


def outcomes(cache):
    return [trial.outcome for trial in cache.trial_log(PROBLEM, GPU, "emulator").read()]


def store_failure(cache, reason):
    binary = look_up(PROBLEM, GPU, cache).binary
    failure = {"passed": False, "level": "full", "on": "emulator", "reason": reason, "gate": CHECK_VERSION}
    cache.store_check(binary, GPU, "emulator", failure)
    return binary


def test_a_worker_that_is_killed_once_is_replaced(cache, tmp_path):
    (tmp_path / "kill.accident").touch()
    assert tune().trials == 1 and outcomes(cache) == ["ok"] and not list(tmp_path.glob("*.accident"))


@pytest.mark.parametrize(("accidents", "words"), [(["kill", "kill-again"], "status -9"), (["ecc"], "ECC")])
def test_a_machines_error_ends_the_search_and_blames_no_kernel(cache, tmp_path, accidents, words):
    for name in accidents:
        (tmp_path / f"{name}.accident").touch()
    with pytest.raises(DeviceError, match=words):
        tune()
    assert not cache.checks(GPU, "emulator")
    assert tune() == cache.winners_for(PROBLEM, GPU)[0] and outcomes(cache) == ["ok"]


@pytest.mark.parametrize(
    "reason",
    [
        "the process died with status -9",
        "the NVIDIA driver lacks cuEventElapsedTime: install driver 580 or later",
        "cuStreamSynchronize failed with CUDA_ERROR_ECC_UNCORRECTABLE: `flashgen doctor` checks the driver and the GPU",
    ],
)
def test_a_machines_error_that_an_older_version_stored_has_lapsed(cache, reason):
    found, log = tune(), cache.trial_log(PROBLEM, GPU, "emulator")
    log.append(dataclasses.replace(log.read()[0], outcome="failed", reason=reason))
    store_failure(cache, reason)
    assert tune() == found and outcomes(cache) == ["ok", "failed", "ok"]


@pytest.mark.parametrize("tuned_before", [False, True])
def test_a_stored_failure_stands_until_verify(cache, tmp_path, tuned_before):
    if tuned_before:
        tune()
    binary = store_failure(cache, "wrong result: a race")
    with pytest.warns(FlashgenWarning, match="a race.*flashgen verify"), pytest.raises(KernelError, match="a race"):
        tune()
    with pytest.raises(KernelError, match="flashgen verify"):
        tune()
    assert cli.run(["export", *OPTIONS, "--name", "attend", "-o", str(tmp_path / "exported")]) == 1
    assert not stored_verdict(cache, open_device("emu:a100"), binary).passed
    assert cli.run(["verify", *OPTIONS]) == 0
    assert tune().cubin_sha256 == binary.checksum


def test_a_dask_worker_sees_the_coordinators_failures_and_its_own(cache):
    binary, posted = store_failure(cache, "wrong result: a race"), []
    other = dataclasses.replace(binary, cubin=b"another")
    request = relay.SearchRequest(PROBLEM, SearchPlan(1), [], [], cache.checks(GPU, "emulator"))
    remote, device = relay._RelayedStore(request, lambda kind, *given: posted.append(kind)), open_device("emu:a100")
    verdicts.record_failure(remote, device, other, "short", KernelError("a kernel crashed"))
    assert "a race" in verdicts.stored_failure(remote, device, binary).reason
    assert "crashed" in verdicts.stored_failure(remote, device, other).reason and posted == ["check"]
