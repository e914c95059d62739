"""Describing the interface of the flashgen that is imported, as plain data."""

import functools
import importlib
import inspect

import typer

from flashgen.cli import app


def resolve(name):
    """`module:attribute.attribute`."""
    module, _, attributes = name.partition(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))


def parameters(function):
    """The kind and the default of each, in order."""
    return {
        name: [parameter.kind.name, "required" if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    }


def commands(command=None, name="flashgen"):
    """What each flag of each command takes. A positional argument goes by its place."""
    command = command or typer.main.get_command(app)
    flags = {}
    for place, option in enumerate(command.params):
        about = {
            "switch": getattr(option, "is_flag", False),
            "repeats": option.multiple,
            "required": option.required,
            "default": None if option.default is None else str(option.default),
        }
        positional = option.param_type_name == "argument"
        flags |= dict.fromkeys([f"argument {place}"] if positional else option.opts + option.secondary_opts, about)
    found = {name: flags}
    for word, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {word}")
    return found


def json_keys(value, path=""):
    """The path and the type of everything in a command's output. `[]` stands for any item of a list."""
    if isinstance(value, dict):
        keys = value.keys()
        if path.endswith(".config"):  # the other knobs belong to the templates
            keys &= {"family", "block_m", "block_n"}
        elif path.endswith(".versions"):  # the others depend on what is installed
            keys &= {"flashgen", "nvrtc"}
        elif path.endswith((".mix", ".quoted")):  # their keys are data: opcodes, and the peers' versions
            keys = ()
        return {f"{path} object"}.union(*(json_keys(value[key], f"{path}.{key}") for key in keys))
    if isinstance(value, list):
        return {f"{path} list"}.union(*(json_keys(item, f"{path}[]") for item in value))
    kinds = {str: {f"{path} string"}, bool: {f"{path} bool"}, int: {f"{path} number"}, float: {f"{path} number"}}
    return {path} | kinds.get(type(value), set())


def returned_objects():
    """One of each thing that a documented call returns. It tunes for one trial in the usual cache."""
    import numpy as np

    import flashgen
    from flashgen.compiler import compile_source
    from flashgen.devices import open_device
    from flashgen.emulator import Memory, Program
    from flashgen.gpus import GPUS

    problem = flashgen.Problem(heads=1, seqlen_q=16, head_dim=16)
    winner = flashgen.tune(problem, device="emu:a100", trials=1)
    binary = compile_source('extern "C" __global__ void kernel() {}', GPUS["a100"].target)
    launch = {"grid": (1, 1, 1), "block": (32, 1, 1), "shared_bytes": 0, "arguments": []}
    return {
        "problem": problem,
        "winner": winner,
        "winner's GPU": winner.gpu,
        "kernel": flashgen.load(problem, device="emu:a100"),
        "gradients": flashgen.Gradients(*np.zeros(4)),
        "binary": binary,
        "stats": Program(binary.ptx).run("kernel", **launch, memory=Memory(1 << 20), gpu=GPUS["a100"]),
        "device": open_device("emu:a100"),
    }
