"""Finds a config file, on disk or on the Hugging Face Hub, and reads its JSON."""

import json
import os
import re
from pathlib import Path
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.reading import PastLimit, parse_json, read_bytes

FILE_NAME = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def read_config(model: str) -> dict[str, Any]:
    """Returns the JSON object of a config file, given its path, its folder or a Hugging Face model's name."""
    path = _locate(model)
    try:
        # Only ASCII keys and values matter, so a stray byte in some label is no reason to refuse the file.
        config = parse_json(read_bytes(path), errors="replace")
    except OSError as error:
        raise ArgumentError(f"cannot read {path} ({error.strerror}): name a {FILE_NAME} or its folder") from None
    except PastLimit as error:
        raise ArgumentError(f"{path} is {error} for a config file: name the model's {FILE_NAME}") from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and not error.doc.strip():
            raise ArgumentError(f"{path} is empty: download it again") from None
        raise ArgumentError(f"{path} is not valid JSON ({error}): mend it, or download it again") from None
    if not isinstance(config, dict):
        raise ArgumentError(f"{path} does not hold a JSON object: name the model's {FILE_NAME}")
    return config


def _locate(model: str) -> Path:
    if not model.strip():
        raise ArgumentError(f"the model has no name: give a {FILE_NAME}, its folder, or a Hugging Face name")
    path = os.path.expanduser(model)  # noqa: PTH111 (Path's raises with no home)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        return Path(path, FILE_NAME)
    if os.path.lexists(path) or model.lower().endswith(".json") or not _HUB_NAME.fullmatch(model):
        return Path(path)
    return _download(model)


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ArgumentError(
            f"there is no file or folder {name}, and a Hugging Face name needs huggingface_hub: "
            "run `pip install 'flashgen[hub]'`"
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(name, FILE_NAME))
    except Exception as error:  # its errors and its HTTP library's have no common base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ArgumentError(
            f"there is no file or folder {name}, and Hugging Face gave no {FILE_NAME} for it ({cause}): "
            "check the name and the connection, and for a gated model run `hf auth login`"
        ) from None
