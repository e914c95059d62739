"""Reading the folders that `make` wrote, one for each release."""

import functools
import json
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = sorted(path.name for path in HERE.glob("[0-9]*.*"))


@functools.cache
def interface(release):
    return json.loads((HERE / release / "interface.json").read_text())


@functools.cache
def files(release, part):
    with tarfile.open(HERE / release / f"{part}.tar.xz", "r|xz") as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


def unpack(release, part, under=""):
    """Into the working folder."""
    for name, data in files(release, part).items():
        if name.startswith(under):
            path = Path(name.removeprefix(under))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
