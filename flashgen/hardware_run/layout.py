"""The paths in the checkout, and in the folder that becomes the archive."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = "flashgen-gpu"

SUMMARY = "summary.jsonl"  # a line for each stage that ran
MACHINES = "machines.jsonl"  # a line for each command that reached a GPU
FAMILIES = "families.json"  # the families that failed the short check
CACHE = "cache"  # holds the searches that covered every family
REPORTS = "headline", "bench", "backward", "flex", "decode", "serving", "models", "video"  # each leaves STAGE.json
