"""An output never costs a user's text, and flashgen's own files leave no backups."""

import errno
import shutil
import stat
from pathlib import Path

import pytest

from tests.cache.records import fill

INSPECT = "inspect --heads 1 --seqlen 32 --head-dim 16 --set family=mma,block_m=32,block_n=32"
TEXTS = {
    "notes": b"my notes\n",
    "Latin-1": "// modèle\n".encode("latin-1"),
    "UTF-16": "// my kernel\r\n".encode("utf-16"),
    "short, with NULs": b"// mine\0\0\n",
    "UTF-16 with no mark": "// mine\n".encode("utf-16-le"),
    "a stray NUL": b"int x;\n" * 50 + b"\0",
}


def backups():
    return {path.name: path.read_bytes() for path in Path().glob("*.bak")}


def test_an_edit_with_no_summary_line_is_kept(flashgen):
    flashgen(f"{INSPECT} -o k.cu")
    original = Path("k.cu").read_bytes()
    edit = original.replace(original.splitlines()[1], b"// mine")
    for _ in range(2):  # the same edit needs no second copy
        Path("k.cu").write_bytes(edit)
        assert "k.cu.1.bak" in flashgen(f"{INSPECT} -o k.cu").err
        assert backups() == {"k.cu.1.bak": edit} and Path("k.cu").read_bytes() == original


@pytest.mark.parametrize("text", TEXTS)
def test_any_text_is_kept_with_its_mode(flashgen, text):
    Path("out").write_bytes(TEXTS[text])
    Path("out").chmod(0o600)
    Path("out.1.bak").symlink_to("nowhere")
    assert flashgen(f"{INSPECT} --emit cubin -o out").status == 0
    assert Path("out.2.bak").read_bytes() == TEXTS[text] and not Path("nowhere").exists()
    assert stat.S_IMODE(Path("out.2.bak").stat().st_mode) == 0o600


def test_only_an_edited_output_is_kept(flashgen):
    Path("out").touch()
    for options in ("", "--emit cubin", "--emit ptx", "--json", "--emit ptx --json", "--emit ptx"):
        assert flashgen(f"{INSPECT} {options} -o out").status == 0
    assert not backups()
    edit = Path("out").read_bytes() + b"// a note\n"
    Path("out").write_bytes(edit)
    flashgen(f"{INSPECT} --emit ptx -o out")
    assert backups() == {"out.1.bak": edit}


def test_only_an_edited_page_is_kept_whichever_cache_it_shows(flashgen, caches):
    fill(caches[0])
    assert [flashgen(line).status for line in ("report", "report --cache other", "report")] == [0, 0, 0]
    assert not backups() and not Path("other").exists()
    edit = Path("report.html").read_bytes().replace(b"<title>", b"<title>My ")
    Path("report.html").write_bytes(edit)
    flashgen("report")
    assert backups() == {"report.html.1.bak": edit}


@pytest.mark.parametrize(("cache", "runs"), [("cache", 2), ("/dev/null/cache", 1)])
def test_the_doctor_keeps_the_file_once_and_not_after_each_probe(flashgen, monkeypatch, cache, runs):
    monkeypatch.setattr("flashgen.doctor.run_probes", lambda *given, **options: [])
    Path("out").write_bytes(b"mine")
    for _ in range(runs):
        flashgen(f"doctor --report out --cache {cache}")
    assert backups() == {"out.1.bak": b"mine"} and "findings" in Path("out").read_text()


def test_a_file_that_cannot_be_backed_up_is_not_overwritten(flashgen, monkeypatch):
    def full_disk(original, copy):
        copy.write(original.read(1))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", full_disk)
    Path("out").write_bytes(b"mine")
    result = flashgen("report -o out")
    assert result.status == 1 and "could not be backed up" in result.err and "No space" in result.err
    assert Path("out").read_bytes() == b"mine" and not backups()
