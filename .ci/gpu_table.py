"""Every config of a subspace, timed, so that the estimator and the search can be judged with no GPU."""

import csv
import dataclasses
import json
import math

from gpu_limits import FAILED, PASSED, UNFINISHED, until

from flashgen.cache import Trial
from flashgen.cache.trials import TrialLog
from flashgen.checking import Worker
from flashgen.compiler import binary_key
from flashgen.doctor import versions
from flashgen.errors import CompileError, KernelError
from flashgen.kernels import variants
from flashgen.tuning.compiling import Compilation, compile_threads
from flashgen.tuning.judges import Measurements


def subspace(ranked, most):
    """The pins, and every variant that has them. Knobs take the best one's values, first knob first, until it fits.

    That pins the tile, whose best sizes are published, and frees the switches, whose gains are not. Variants that
    differ from the best in fewer knobs come first, so that a table which is cut short shows each knob's own effect.
    """
    best = ranked[0]
    pins, knobs = {"family": best.family}, iter(best.space)
    while len(ranked) > most:
        knob = next(knobs)
        pins[knob] = getattr(best, knob)
        ranked = [variant for variant in ranked if getattr(variant, knob) == pins[knob]]
    return pins, sorted(ranked, key=lambda variant: len(variant.config.items() - best.config.items()))


def write_table(device, folder, name, problem, seconds, most):
    """Gives an exit status."""
    gpu, log = device.gpu, TrialLog(folder, folder / f"{name}.jsonl")
    pins, chosen = subspace(variants(problem, gpu), most)
    varied = {
        knob: sorted({variant.config[knob] for variant in chosen}) for knob in chosen[0].config if knob not in pins
    }
    about = {"gpu": gpu.name, "problem": dataclasses.asdict(problem), "configs": len(chosen)}
    about |= {"pinned": pins, "varied": varied, "limits": dataclasses.asdict(gpu)}
    print(json.dumps(about))
    (folder / f"{name}.json").write_text(json.dumps({**about, "versions": versions()}, indent=1))

    with Worker(device.name) as worker:
        judge = Measurements(problem, device, worker)
        keys = {v: f"{binary_key(v.source, gpu.target)} {judge.stamp(v)} {gpu.model} {problem}" for v in chosen}
        done = {trial.key for trial in log.read()}
        left, compiling = [variant for variant in chosen if keys[variant] not in done], []
        with until(seconds):
            while left or compiling:
                while left and len(compiling) < compile_threads():
                    compiling.append(Compilation(left.pop(0)))
                log.append(time_config(judge, compiling[0], keys[compiling[0].variant]))
                del compiling[0]
        for compilation in compiling:  # the interpreter must not shut down under NVRTC
            compilation.wait()

    logged = {trial.key: trial for trial in log.read()}
    trials = {variant: logged[key] for variant, key in keys.items() if key in logged}
    with (folder / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*chosen[0].config, "outcome", "measured_ms", "estimated_ms", "reason"])
        for variant, trial in trials.items():
            times = trial.time_ms if trial.time_ms < math.inf else "", variant.estimate(problem).ms
            writer.writerow([*variant.config.values(), trial.outcome, *times, trial.reason])
    if any(trial.outcome == "failed" for trial in trials.values()):
        return FAILED
    return PASSED if len(trials) == len(chosen) else UNFINISHED


def time_config(judge, compilation, key):
    config = compilation.variant.config
    try:
        binary = compilation.result()
        if binary.spill_bytes:
            return Trial(config, key, "spills", reason=f"{binary.spill_bytes} bytes a thread")
        return Trial(config, key, "ok", judge.trial(compilation.variant, binary))
    except CompileError as error:
        return Trial(config, key, "not compiled", reason=str(error))
    except KernelError as error:
        return Trial(config, key, "failed", reason=str(error))
