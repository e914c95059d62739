"""Each command's help."""

import re
import shlex

import pytest
import typer

from flashgen.cli import app
from flashgen.cli.help import EXAMPLES


def commands(command=None, name=""):
    command = command or typer.main.get_command(app)
    found = {name: command}
    for word, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {word}".strip())
    return found


COMMANDS = commands()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_and_ends_in_examples_that_parse(flashgen, name):
    status, out, _ = flashgen(f"{name} -h")
    assert status == 0 and out.startswith(f"Usage: flashgen {name}")
    assert max(map(len, out.splitlines())) <= 80 and not re.search(r"\w\.\.\.$|<\w+>|None", out, re.MULTILINE)
    examples = re.split(r"\nExamples?:\n", out)[1].splitlines()
    assert [example.strip() for example in examples] == list(EXAMPLES[name])
    for example in examples:
        words = shlex.split(example.partition("flashgen ")[2])
        depth = 2 if words[0] == "cache" else 1
        assert " ".join(words).startswith(name)
        COMMANDS[" ".join(words[:depth])].make_context("example", words[depth:])  # raises on a bad option


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if not hasattr(command, "commands")])
def test_only_an_option_that_takes_a_value_shows_one(flashgen, name):
    out = flashgen(f"{name} --help").out
    for option in COMMANDS[name].params:
        if option.param_type_name == "option":
            (value,) = re.findall(rf"^  (?:-\w, )?{max(option.opts, key=len)}( \S+)?(?:  |$)", out, re.MULTILINE)
            assert bool(value) != option.is_flag
    if "--heads N" in out:
        assert re.search(r"resets? the others", " ".join(out.split()))


def test_giving_one_problem_option_resets_the_others_as_the_help_says(flashgen):
    (bare,), (given,) = (flashgen(f"tune --dry-run --json {options}").json for options in ("", "--batch 1"))
    assert [(row["kv_heads"], row["dtype"], row["causal"]) for row in (bare, given)] == [
        (8, "bf16", True),
        (32, "fp16", False),
    ]
    assert "Default: fp16." in flashgen("tune -h").out and "Default: fp16." not in flashgen("list -h").out


def test_no_command_prints_the_help(flashgen):
    assert flashgen("") == flashgen("--help")
