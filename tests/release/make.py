"""Make a release's fixtures with that release: `python -m tests.release.make COMMIT [PART ...]`.

It unpacks the commit, runs this package's `make_*` modules inside it, and writes tests/release/VERSION/. The tests
take up every such folder. Never change a folder to make a test pass: it stands for what users already have.
Its measured times come from the stand-in driver, whose clock is made up.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PARTS = "sources", "stored", "interface"


def in_checkout(commit, parts):
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        shutil.copytree(HERE, Path(checkout, "tests", "release"), dirs_exist_ok=True)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("FLASHGEN_")}
        call = f"from tests.release.make import write; write({str(HERE)!r}, {parts!r})"
        subprocess.run([sys.executable, "-c", call], cwd=checkout, env=variables | {"PYTHONPATH": checkout}, check=True)


def write(destination, parts):
    import flashgen

    checkout = HERE.parents[1]
    assert Path(flashgen.__file__).resolve().is_relative_to(checkout), "another flashgen is in the release's way"
    release = Path(destination, flashgen.__version__)
    release.mkdir(exist_ok=True)
    for part in parts:
        work, made = checkout / f"work-{part}", checkout / f"made-{part}"
        work.mkdir()
        made.mkdir()
        os.chdir(work)
        os.environ["FLASHGEN_CACHE"] = str(work / "cache")
        importlib.import_module(f"tests.release.make_{part}").make(made)
        files = sorted((path for path in made.rglob("*") if path.is_file()), key=lambda path: (path.suffix, path))
        for path in files:
            for local in (checkout, sys.prefix):
                assert os.fsencode(local) not in path.read_bytes(), f"{path} holds a path of this machine"
        if part == "interface":  # it stays text, to be read and searched
            shutil.copytree(made, release, dirs_exist_ok=True)
            continue
        with tarfile.open(release / f"{part}.tar.xz", "w:xz") as archive:
            for path in files:
                entry = tarfile.TarInfo(path.relative_to(made).as_posix())  # with no owner and no date
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help=f"of {', '.join(PARTS)}")
    in_checkout(**vars(parser.parse_args()))
