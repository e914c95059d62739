"""The `flashgen` command."""

import functools
import sys
import warnings
from typing import Annotated, Any

import typer

from flashgen.cli import bench, cache, doctor, export, inspect, listing, process, report, script, tune, verify
from flashgen.cli.help import HelpCommand, HelpGroup
from flashgen.cli.output import note, print_to_stderr
from flashgen.errors import ArgumentError, FlashgenError
from flashgen.version import __version__

app = typer.Typer(
    cls=HelpGroup,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_command = functools.partial(app.command, cls=HelpCommand)
_command("tune")(tune.tune)
_command("inspect")(inspect.inspect)
_command("list")(listing.list_winners)
_command("verify")(verify.verify)
_command("export")(export.export)
_command("bench")(bench.bench)
_command("report")(report.report)
_command("doctor")(doctor.doctor)
_command(
    "run", context_settings=script.CONTEXT_SETTINGS, short_help="Run a program that imports flash_attn, unedited."
)(script.run_program)
app.add_typer(cache.app, name="cache")

_UsageError: Any = typer.BadParameter.__mro__[1]  # typer gives the base of its usage errors no public name


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Generate, check, tune and cache flash-attention kernels."""
    if version or context.invoked_subcommand is None:
        print(f"flashgen {__version__}" if version else context.get_help())
        raise typer.Exit


def _fail(message: object, status: int) -> int:
    print_to_stderr("error: " + " ".join(str(message).split()))  # one line, as it may hold a command to paste
    return status


def run(arguments: list[str]) -> int:
    """Runs the command, and returns the exit status: 0, 1 for a failure, 2 for bad arguments, or 130 for Ctrl-C."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            status = app(arguments, prog_name="flashgen", standalone_mode=False)
            sys.stdout.flush()
            return status or 0
        except _UsageError as error:
            command = error.ctx.command_path if error.ctx else "flashgen"
            return _fail(f"{error.format_message()} See `{command} --help`.", 2)
        except FlashgenError as error:
            return _fail(error, 2 if isinstance(error, ArgumentError) else 1)
        except (KeyboardInterrupt, typer.Abort):
            return 130
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            return 1  # as typer does when the pipe breaks inside a command
        except OSError as error:
            return _fail(error, 1)


def main() -> None:
    with process.standard_streams(), process.unwinding_on_signals():
        sys.exit(run(sys.argv[1:]))
