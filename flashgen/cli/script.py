"""The `flashgen run` command."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from flashgen.errors import ArgumentError
from flashgen.integrations.flash_attn_modules.finder import child_variables

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # whatever follows the script is its own


def run_program(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The script, or with -m the module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The program's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    no_fa3: Annotated[
        bool, typer.Option("--no-fa3", help="Provide only flash-attn 2, and no flash_attn_interface.")
    ] = False,
) -> None:
    """Run a Python program in which `import flash_attn` gives flashgen's drop-in, as it does in its child processes."""
    if not module and (program := shutil.which(script)) and not Path(script).exists():
        remedy = "leave it out" if script.startswith("python") else f"if it is written in Python, name it as {program}"
        raise ArgumentError(f"{script} is a command, and `flashgen run` takes the place of python: {remedy}")
    # Python itself replaces this process, so the program sees nothing of the command's own streams and handlers.
    command = [sys.executable, "-m" if module else "--", script, *(arguments or ())]
    os.execve(sys.executable, command, {**os.environ, **child_variables(fa3=not no_fa3)})
