"""Made-up winners, and caches that hold nothing else."""

import dataclasses

from flashgen import resources
from flashgen.cache import Cache, Trial, Winner
from flashgen.checking import CHECK_VERSION
from flashgen.compiler import Binary
from flashgen.gpus import GPUS
from flashgen.kernels import stored_variant, variants
from flashgen.problem import Problem

GPU = GPUS["a100"]
PROBLEM = Problem(heads=3, seqlen_q=200, head_dim=16)


def config(block_n=32, problem=PROBLEM, gpu=GPU):
    """A small kernel, which compiles and runs quickly."""
    return variants(problem, gpu, {"family": "mma", "block_m": 32, "block_n": block_n})[0].config


def winner(problem=PROBLEM, gpu=GPU, block_n=32, **changes):
    knobs = config(block_n, problem, gpu)
    made_up = Winner(
        problem=problem,
        gpu=gpu,
        config=knobs,
        time_ms=1.0,
        origin="measured",
        trials=5,
        default={"config": knobs, "time_ms": 2.0},
        cubin_sha256="",
        check={"on": "hardware", "gate": CHECK_VERSION},
        timing={},
        versions={},
    )
    return dataclasses.replace(made_up, **changes)


def empty_caches(tmp_path, monkeypatch):
    """The user's cache, and one that writes to the folder which that takes for the shipped one."""
    monkeypatch.setattr(resources, "TUNED", tmp_path / "shipped")
    return Cache(tmp_path / "cache"), Cache(tmp_path / "shipped")


def only(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(cache, gpu=GPU, **changes):
    """A winner with a made-up binary, its verdict and a trial: one of each kind of file, with no compile."""
    record = winner(gpu=gpu, **changes)
    source = stored_variant(record.problem, gpu, record.config).source
    binary = Binary("key", source, "ptx", f"{gpu.target} {record.config}".encode(), "")
    cache.store_binary(binary, gpu.target, "mma", record.config)
    cache.store_check(binary, gpu, "hardware", {"passed": True, "level": "full", "gate": CHECK_VERSION})
    cache.trial_log(record.problem, gpu, "hardware").append(Trial(record.config, "key", "ok", record.time_ms))
    cache.store_winner(dataclasses.replace(record, cubin_sha256=binary.checksum))
    return binary
