"""Finds a config file, on disk or on the Hugging Face Hub, and reads its JSON."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.models.section import shortened
from flashgen.reading import PastLimit, parse_json, read_bytes

FILE_NAME = "config.json"
INDEX_NAME = "model_index.json"
MAX_COMPONENTS = 16
_NO_MODEL = re.compile("Tokenizer|Scheduler|Processor|FeatureExtractor|Guidance")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class PipelineConfigs:
    components: dict[str, dict[str, Any] | ArgumentError]  # by folder: each model's config, or why there is none


def read_source(model: str) -> dict[str, Any] | PipelineConfigs:
    """Returns a config or a pipeline's configs, given a file, a folder or a Hugging Face name."""
    path, fetch = _locate(model)
    config = _read(path)
    if path.name != INDEX_NAME:
        return config
    # An entry is a library and a class. Tokenizers, schedulers and processors have no config.json.
    classes = {
        name: entry[1]
        for name, entry in config.items()
        if isinstance(entry, list) and len(entry) > 1 and isinstance(entry[1], str) and not _NO_MODEL.search(entry[1])
    }
    if len(classes) > MAX_COMPONENTS:
        raise ArgumentError(f"{path} lists {len(classes)} models, and the limit is {MAX_COMPONENTS}: name one of them")
    components: dict[str, dict[str, Any] | ArgumentError] = {}
    for name, kind in classes.items():
        if not name.isidentifier():
            raise ArgumentError(f"{path} lists {shortened(repr(name))}, which is not the name of a component")
        try:
            components[name] = _read(fetch(f"{name}/{FILE_NAME}")) | {"architectures": [kind]}
        except ArgumentError as error:
            components[name] = error
    return PipelineConfigs(components)


def _read(path: Path) -> dict[str, Any]:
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


def _locate(model: str) -> tuple[Path, Callable[[str], Path]]:
    """Returns the file, and a function that finds another file of the same folder or repository."""
    if not model.strip():
        raise ArgumentError(f"the model has no name: give a {FILE_NAME}, its folder, or a Hugging Face name")
    path = os.path.expanduser(model)  # noqa: PTH111 (Path's raises with no home)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        is_pipeline = os.path.lexists(Path(path, INDEX_NAME)) and not _describes_a_model(Path(path, FILE_NAME))
        return Path(path, INDEX_NAME if is_pipeline else FILE_NAME), Path(path).joinpath
    if os.path.lexists(path) or model.lower().endswith(".json") or not _HUB_NAME.fullmatch(model):
        return Path(path), Path(path).parent.joinpath
    fetch = functools.partial(_download, model)
    try:
        file = fetch(FILE_NAME)
    except ArgumentError:
        with contextlib.suppress(ArgumentError):
            return fetch(INDEX_NAME), fetch
        raise
    if not _describes_a_model(file):
        with contextlib.suppress(ArgumentError):
            return fetch(INDEX_NAME), fetch
    return file, fetch


def _describes_a_model(path: Path) -> bool:
    """Some pipelines keep a config.json with nothing of use beside their index."""
    with contextlib.suppress(ArgumentError):
        return any(key == "model_type" or "head" in key for key in _read(path))
    return False


def _download(name: str, file: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ArgumentError(
            f"there is no file or folder {name}, and a Hugging Face name needs huggingface_hub: "
            "run `pip install 'flashgen[hub]'`"
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # its errors and its HTTP library's have no common base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ArgumentError(
            f"there is no file or folder {name}, and Hugging Face gave no {file} for it ({cause}): "
            "check the name and the connection, and for a gated model run `hf auth login`"
        ) from None
