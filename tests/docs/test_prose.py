"""What the README and the manual name in their sentences exists: commands, options, scripts, extras and links."""

import re
import shlex
import tomllib

import pytest
import typer

import flashgen
from flashgen.cli import app
from tests.docs.pages import PAGES, ROOT, Page


def commands(command=None, name="flashgen"):
    """Each command line's first words, with the options that may follow them."""
    command = command or typer.main.get_command(app)
    found = {name: {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}}
    for word, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {word}")
    return found


COMMANDS = commands()
NOTES = [*sorted(ROOT.glob("flashgen/*/README.md")), ROOT / ".ci/README.md", ROOT / "benchmarks/README.md"]
each_page = pytest.mark.parametrize("name", PAGES)


@each_page
def test_inline_commands_and_their_options_exist(name):
    for code in Page(name).code:
        if " -" in code and "flashgen " + code.partition(" -")[0] in COMMANDS:  # as in `tune --model`
            code = f"flashgen {code}"
        if code.startswith("flashgen "):
            words = shlex.split(code)
            command = " ".join(words[: 3 if words[1] == "cache" else 2])
            assert command in COMMANDS, code
            assert {word for word in words if word.startswith("-")} <= COMMANDS[command], code


@each_page
def test_options_that_stand_alone_exist(name):
    page = Page(name)
    scripts = [path.read_text() for pattern in (".ci/gpu*", "benchmarks/*.py") for path in ROOT.glob(pattern)]
    known = set(re.findall(r"--[a-z-]+", " ".join(scripts + page.scripts()))).union(*COMMANDS.values())
    assert {flag for code in page.code if code.startswith("--") for flag in re.findall(r"--[a-z-]+", code)} <= known


@each_page
def test_inline_scripts_extras_and_public_names_exist(name):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for code in Page(name).code:
        if module := re.match(r"python -m (\S+)", code):
            code = module[1].replace(".", "/") + ".py"
        if path := re.match(r"(?:python )?((?:\.ci|benchmarks|flashgen|templates|tests|tuned)/[\w./]*\w)(?: |$)", code):
            assert "NAME" in code or (ROOT / path[1]).exists(), code
        if extra := re.match(r'pip install .*"\.\[(\w+)\]"', code):
            assert extra[1] in extras, code
        if member := re.match(r"flashgen\.(\w+)", code):
            assert member[1] in flashgen.__all__ or list(ROOT.glob(f"flashgen/{member[1]}*")), code


@pytest.mark.parametrize("name", PAGES + [str(path.relative_to(ROOT)) for path in NOTES])
def test_relative_links_and_their_anchors_resolve(name):
    page = Page(name)
    for link in page.links:
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.path.parent / file if file else page.path
            assert target.is_file() and (not anchor or anchor in Page(target).anchors), link


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= set(Page("README.md").links)


def test_usage_lists_every_command():
    code = Page("docs/usage.md").code
    assert COMMANDS.keys() - {"flashgen", "flashgen cache"} <= set(code)
