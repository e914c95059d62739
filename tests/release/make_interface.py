"""The signatures, attributes, flags, JSON keys and op schemas."""

import dataclasses
import importlib
import inspect
import json
import textwrap
from pathlib import Path

import pytest
import torch

import flashgen
from flashgen.gpus import GPUS
from tests.release import surface
from tests.release.using import command

# Everything in these modules' `__all__` is public.
MODULES = "", ".integrations.sdpa", ".integrations.flash_attn", ".integrations.transformers", ".integrations.torch"
# And these, which the manual shows.
SHOWN = (
    "flashgen:integrations.transformers.register",
    "flashgen.integrations:scaled_dot_product_attention",
    "flashgen.integrations:flash_attn_func",
    "flashgen.cli:app",
    "flashgen.cli:main",  # an installed script imports it
    "flashgen.compiler:compile_source",
    "flashgen.devices:open_device",
    "flashgen.emulator:Hazard",
    "flashgen.emulator:Memory",
    "flashgen.emulator:Memory.allocate",
    "flashgen.emulator:Memory.read",
    "flashgen.emulator:Program",
    "flashgen.emulator:Program.run",
    "flashgen.emulator:encode_tensor_map",
    "flashgen.gpus:GPUS",
)
# A returned object shows its fields, or else the attributes that are named here.
ATTRIBUTES = {
    "kernel": ["problem", "device", "origin", "source", "ptx", "cubin", "config", "workspace_bytes", "__call__"],
    "gradients": flashgen.Gradients._fields,
    "binary": ["source", "ptx", "cubin"],
    "stats": ["instructions", "global_bytes_read", "global_bytes_written", "bank_conflicts"],
    "device": ["name", "seed"],
}

SMALL = "--heads 1 --seqlen 16 --head-dim 16"
EMULATED = f"{SMALL} --device emu:a100"
SPELLINGS = (
    "--device emu:t4",
    "--device emu:h100 --backward",
    "--device emu:h100 --batch 2 --heads 8 --kv-heads 2 --seqlen 2k --dtype BF16,half,tf32,fp32,fp8",
    "--device emu:h100 --causal --window 128 --softcap 30 --alibi --sinks --mask bool,bias",
    "--device emu:h100 --top-left --varlen --seqlen 100 --seqlen-k 300 --head-dim 192 --value-dim 128",
    "--device emu:h100 --kvcache --page-size 16 --window 64:-1,8:4",
)
# Each list runs in order, in an empty folder with an empty cache. All but the first are slow.
SESSIONS = {
    "common": [
        f"tune {EMULATED} --dry-run",
        f"tune {EMULATED} --trials 2",
        f"inspect {EMULATED}",
        f"inspect {EMULATED} --emit ptx",
        f"inspect {EMULATED} --emit sass",
        f"inspect {EMULATED} --emit stats",
        f"list {EMULATED}",
        f"verify {EMULATED}",
        f"export {EMULATED} --name k -o attn",
        f"report {EMULATED}",
        f"cache build {EMULATED}",
        "cache export bundle.zip",
        "cache import bundle.zip --cache there",
        "cache import bundle.zip --cache there --replace",
        "cache prune --trials",
    ],
    "on a GPU": [
        f"export {SMALL} --name k -o attn --set family=simt --device emu:t4",
        f"verify {SMALL} --source attn/k.cu --device cuda:0",
        f"bench {SMALL} --peers fa2 --device cuda:0",
    ],
    "doctor": ["doctor --device emu:t4"],
    "instruction counts": ["bench --device emu:h100"],
}


def describe(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return {"bases": [base.__name__ for base in value.__mro__]}
    return {"parameters": surface.parameters(value)} if inspect.isclass(value) or inspect.isfunction(value) else {}


def attributes(name, value):
    names = ATTRIBUTES.get(name) or [field.name for field in dataclasses.fields(value)]
    kinds = {key: type(getattr(value, key)) for key in names}
    return {key: kind.__name__ if kind in (str, bytes, int, float, bool, dict) else None for key, kind in kinds.items()}


def make(folder):
    modules = [importlib.import_module(f"flashgen{name}") for name in MODULES]
    names = [*(f"{module.__name__}:{name}" for module in modules for name in module.__all__), *SHOWN]
    ops = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("flashgen::"))
    interface = {
        "names": {name: describe(surface.resolve(name)) for name in names},
        "attributes": {name: attributes(name, value) for name, value in surface.returned_objects().items()},
        "gpus": list(GPUS),
        "ops": [str(getattr(torch.ops.flashgen, name.partition("::")[2]).default._schema) for name in ops],
        "commands": surface.commands(),
        "problems": {line: command(line) for line in (f"tune --dry-run {options}" for options in SPELLINGS)},
        "json": {},
    }
    for name, lines in SESSIONS.items():
        print(name, flush=True)
        Path(name).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(name)
            patch.setenv("FLASHGEN_CACHE", str(Path("cache").resolve()))
            interface["json"][name] = {line: sorted(surface.json_keys(command(line))) for line in lines}
    (folder / "interface.json").write_text(dump(interface, 3) + "\n")


def dump(value, depth):
    """JSON with one line for each thing at that depth."""
    if not (depth and value and isinstance(value, dict)):
        return json.dumps(value)
    items = ",\n".join(f"{json.dumps(key)}: {dump(item, depth - 1)}" for key, item in value.items())
    return "{\n" + textwrap.indent(items, " ") + "\n}"
