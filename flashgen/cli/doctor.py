"""The `flashgen doctor` command."""

import collections
import dataclasses
import json as jsonlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from flashgen.cache import Cache
from flashgen.cli.backups import Output
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, chosen_device
from flashgen.cli.output import note, print_json, say
from flashgen.devices import open_device
from flashgen.errors import DeviceError
from flashgen.scalars import counted


def doctor(
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also probe each instruction form and PyTorch, and save it all as JSON."),
    ] = None,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Check that flashgen works on this machine.

    It checks the driver, NVRTC, the GPU and the cache, and runs each kernel family forward and backward.
    """
    from flashgen import doctor  # it loads the emulator

    named = device or os.environ.get("FLASHGEN_DEVICE")
    name, store = chosen_device(named or (None if doctor.has_no_gpu() else "cuda:0")), Cache(cache, strict=False)
    installed = doctor.check_machine(name, store)

    def findings() -> Iterator[doctor.Finding]:
        yield from installed
        if all(finding.status != "failed" for finding in installed):
            yield from doctor.run_probes(open_device(name), store, thorough=report is not None)

    found: dict[str, Any] = {"device": name, "versions": doctor.versions(), "first_failure": None, "findings": []}
    first, saved = None, Output(report, store) if report else None
    tell = note if json else say
    for finding in findings():
        if first is None and finding.status == "failed":
            first, found["first_failure"] = finding, finding.name
        found["findings"].append(dataclasses.asdict(finding))
        if saved:  # after each probe, because a bad one can take the whole machine down
            saved.write(jsonlib.dumps(found, indent=1).encode())
        status = finding.status.upper() if finding.status == "failed" else finding.status
        tell(f"{status:8}{finding.name}: {finding.detail}", 8)

    if json:
        print_json(found)
    if report:
        note(f"Saved the report to {report}")
    if first and first in installed:
        raise DeviceError(first.detail)
    if first:
        remedy = f"please report this, with {report}" if report else "`flashgen doctor --report FILE` narrows it down"
        raise DeviceError(f"the first probe to fail on {name} is `{first.name}`: {remedy}")
    statuses = collections.Counter(finding["status"] for finding in found["findings"])
    tell(_summary(statuses, name), 0)


def _summary(statuses: collections.Counter[str], device: str) -> str:
    counts = [f"{counted(statuses['ok'], 'check')} passed", "none failed"]
    counts += [f"{statuses['warning']} gave a warning"] * bool(statuses["warning"])
    counts += [f"{counted(statuses['skipped'], 'was', 'were')} skipped"] * bool(statuses["skipped"])
    where = f"the emulator ({device}). No GPU was tested" if device.startswith("emu:") else device
    return f"{', '.join(counts)}: flashgen works on {where}."
