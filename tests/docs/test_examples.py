"""Every block of the README and the manual, as written, on a machine with no GPU."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, Page, clone
from tests.docs.reader import KINDS, shell
from tests.standin import environment

SLOW = {
    f"docs/{name}.md"
    for name in ("benchmarking", "cache", "export", "many-gpus", "models", "recording", "search", "serving", "training")
} | {f"docs/{host}.md" for host in ("flash-attn", "integrations", "jax", "transformers")}
SECONDS = 1200


def machine(tmp_path, scripts):
    """The environment of a reader with no driver and an empty cache, whose commands are in `scripts`."""
    path = os.pathsep.join([str(scripts), os.environ["PATH"]])
    return {**environment(driver=None), "PATH": path, "FLASHGEN_CACHE": str(tmp_path / "cache")}


def read(tmp_path, page, *kinds):
    """The exit status and the output of a new process that follows the page in an empty folder."""
    folder = tmp_path / "folder"
    folder.mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "tests.docs.reader", page, *kinds],
        cwd=folder,
        env=machine(tmp_path, sysconfig.get_path("scripts")),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as reader:
        try:
            output, _ = reader.communicate(timeout=SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):  # whatever a failed example has left running
                os.killpg(reader.pid, signal.SIGKILL)
    return reader.returncode, output


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in PAGES[1:] if Page(page).blocks],
)
def test_a_page_runs_as_written(tmp_path, page):
    status, output = read(tmp_path, page)
    assert status == 0, output


def test_the_readmes_python_runs_and_becomes_its_cuda(tmp_path):
    status, output = read(tmp_path, "README.md", "python", "cuda")
    assert status == 0 and "README.md:" in output, output


@pytest.mark.slow
def test_the_readmes_first_commands_work_in_a_new_venv(tmp_path, monkeypatch):
    clone(tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    variables = machine(tmp_path, Path(sys.executable).resolve().parent)
    del variables["PYTHONPATH"]
    assert "attention_forward" in shell(Page("README.md").scripts()[0], variables)
    assert list(tmp_path.glob("cache/winners/*/*.estimated.json"))
    assert list(tmp_path.glob("clone/.venv/lib/*/site-packages/flashgen/tuned/winners/*/*.json"))


def test_ci_runs_the_readmes_test_command():
    _, testing = Page("README.md").scripts()
    *_, install, command = testing.strip().split(" && ")
    ci = (ROOT / ".ci/run").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert install == 'pip install ".[test]"' and '".[dev]"' in ci and "flashgen[test]" in extras["dev"]
    assert command in ci.splitlines()


def test_every_block_is_of_a_kind_that_is_exercised():
    assert {block.kind for page in PAGES for block in Page(page).blocks} == KINDS.keys()
    assert {block.kind for block in Page("README.md").blocks} == {"sh", "python", "cuda"}


@pytest.mark.parametrize(
    ("kind", "text", "complaint"),
    [
        ("ruby", "puts 1", "nothing exercises a block of kind 'ruby'"),
        ("", "flashgen tune", "name its language"),
        ("text", "never written", "no file holds this text"),
        ("cuda", "never compiled", "no kernel holds this text"),
        ("sh", "false | cat\ntrue", "exit status 1"),
        ("sh", "echo 'warning: a damaged record' >&2", "a damaged record"),
        ("python", "print(1 + 1)  # 3", "it prints 2, and not 3"),
        ("python", "import warnings, flashgen\nwarnings.warn('hm', flashgen.FlashgenWarning)", "FlashgenWarning: hm"),
    ],
)
def test_a_bad_block_fails_its_page(tmp_path, kind, text, complaint):
    (tmp_path / "page.md").write_text(f"# A page\n\n```{kind}\n{text}\n```\n")
    status, output = read(tmp_path, tmp_path / "page.md")
    assert status == 1 and complaint in output, output
