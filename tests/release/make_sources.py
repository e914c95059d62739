"""Sources that a user edited, each with the header and the example of its export."""

import json
import re
import shutil
from pathlib import Path

from tests.release.using import EXPORT, command, example_outputs

SIZES = "--batch 2 --heads 4 --kv-heads 2 --head-dim 16 --seqlen-k 72"
FEATURES = "--window 20:3 --softcap 5 --alibi --sinks"
MMA, WGMMA, SIMT = "family=mma,block_m=32,block_n=32", "family=wgmma,block_m=64,block_n=64", "family=simt"
MARK = "edited by a user"

# The GPU, the problem's options, the knobs, and the number of splits, which is not compiled in.
SOURCES = {
    "mma": ("a100", f"--seqlen 40 --causal --mask bias {FEATURES}", MMA, None),
    "mma-paged": ("a100", "--seqlen 2 --kvcache --page-size 8 --causal", MMA, 3),
    "mma-fp8-paged-varlen": ("l40s", "--seqlen 40 --dtype fp8 --varlen --page-size 4", MMA, None),
    "mma-b200": ("b200", "--seqlen 40 --dtype bf16 --mask bool", MMA, None),
    "mma-backward": ("a100", f"--backward --seqlen 40 --mask bias {FEATURES}", MMA, 2),
    "mma-backward-b200": ("b200", "--backward --seqlen 40 --dtype bf16 --varlen --causal", MMA, None),
    "wgmma": ("h100", "--seqlen 70 --dtype bf16 --mask bool --causal", f"{WGMMA},persistent=true", None),
    "wgmma-varlen": ("h100", f"--seqlen 70 --varlen {FEATURES}", WGMMA, None),
    "wgmma-fp8": ("h100", "--seqlen 70 --dtype fp8 --top-left", WGMMA, None),
    "wgmma-cluster": ("h100", "--seqlen 70", f"{WGMMA},cluster=2", None),
    "wgmma-backward": ("h100", f"--backward --seqlen 70 --causal --mask bool {FEATURES}", WGMMA, None),
    "simt": ("t4", "--seqlen 20 --dtype fp32 --value-dim 24 --mask bool", SIMT, None),
    "simt-kvcache": ("t4", f"--seqlen 2 --dtype fp32 --kvcache {FEATURES}", SIMT, 2),
    "simt-backward": ("t4", "--backward --seqlen 20 --dtype fp32 --causal --sinks", SIMT, None),
}


def at_start_of_kernels(source, statement):
    edited, count = re.subn(r'(extern "C" __global__[^{;]*\{)', lambda found: f"{found[1]}\n  {statement}", source)
    assert count
    return edited


def edit(source):
    """The manual's edit, a comment that moves every later line, and a statement that shows in the PTX."""
    title, summary, rest = source.split("\n", 2)
    rest = at_start_of_kernels(rest.replace("> 8.f", "> 4.f"), f'asm volatile("// {MARK}");')
    return "\n".join([title, summary, "// This copy rescales sooner.", rest])


def make(folder):
    for name, (gpu, options, knobs, splits) in SOURCES.items():
        print(name, flush=True)
        place = folder / name
        place.mkdir()
        options = f"--device emu:{gpu} {SIZES} {options}"
        (place / "k.cu").write_text(edit(command(f"inspect {options} --set {knobs}")["cuda"]))
        options += f" --set splits={splits}" if splits else ""
        about = command(f"export {EXPORT} --force --source {place}/k.cu {options}")  # it runs the whole check
        for file in ("my_attn.h", "my_attn_example.c", "my_attn.flashgen.json"):
            shutil.copy(Path("attn", file), place)
        case = {
            "gpu": gpu,
            "options": options,
            "problem": about["problem"],
            "pins": {"splits": splits} if splits else None,
            "mark": MARK,
            "files": sorted(Path(file).name for file in about["files"]),
            "example": example_outputs(place / "my_attn_example.c", place / "my_attn.h", gpu),
        }
        (place / "case.json").write_text(json.dumps(case, indent=1))
