"""Does what a page says, block by block, in the current folder: `python -m tests.docs.reader PAGE [KIND...]`."""

import io
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

from flashgen import FlashgenWarning
from tests.docs.pages import Page, clone

# One winner from the bundle, and one that ships with flashgen.
SERVE_THE_IMAGE = """
import flashgen
flashgen.load(flashgen.Problem(heads=2, seqlen_q=64, head_dim=16), device='emu:a100')
llama = flashgen.Problem(heads=32, kv_heads=8, seqlen_q=4096, head_dim=128, dtype='bf16', causal=True)
flashgen.load(llama, device='emu:h100')
"""


def shell(script, environment=None):
    """What it prints. Every command must succeed, and flashgen must not warn."""
    result = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"exit status {result.returncode}:\n{result.stdout[-2000:]}{result.stderr}"
    assert not re.search(r"^warning: |FlashgenWarning", result.stderr, re.MULTILINE), result.stderr
    return result.stdout


class Reader:
    def __init__(self, page):
        self.page = page
        self.namespace = {"__name__": "example", "print": self._print}

    def follow(self, kinds):
        for code in self.page.code:
            if setting := re.fullmatch(r"export FLASHGEN_DEVICE=(emu:\w+)", code):
                os.environ["FLASHGEN_DEVICE"] = setting[1]
        for block in self.page.blocks:
            if not kinds or block.kind in kinds:
                print(f"{self.page.path}:{block.line}", flush=True)
                assert block.kind in KINDS, f"nothing exercises a block of kind {block.kind!r}"
                KINDS[block.kind](self, block)

    def formula(self, block):
        """A fence with no language holds a formula or a diagram."""
        assert not re.search(r"^(\$|flashgen|python|pip|import) ", block.text, re.MULTILINE), "name its language"

    def text(self, block):
        """A quotation from a file that the page has made. It may break off with three dots."""
        files = [path for path in Path().iterdir() if path.is_file()]
        assert any(block.text.removesuffix("...\n").encode() in path.read_bytes() for path in files), (
            "no file holds this text"
        )

    def cuda(self, block):
        """A quotation from a kernel that the page has compiled."""
        sources = Path(os.environ["FLASHGEN_CACHE"]).glob("kernels/*.cu")
        assert any(block.text in path.read_text() for path in sources), "no kernel holds this text"

    def sh(self, block):
        shell(block.text)

    def python(self, block):
        with warnings.catch_warnings():
            warnings.simplefilter("error", FlashgenWarning)
            exec(compile("\n" * block.line + block.text, self.page.path, "exec"), self.namespace)

    def _print(self, *values):
        """A comment after a `print` states its output, or the outputs that it may have, each in quotes."""
        print(*values, end="", file=(printed := io.StringIO()))
        stated = self.page.lines[sys._getframe(1).f_lineno - 1].partition("  # ")[2].strip()
        allowed = re.findall(r'"(.*?)"', stated) or [stated]
        assert not stated or printed.getvalue() in allowed, f"it prints {printed.getvalue()}, and not {stated}"

    def diff(self, block):
        """Applies it to a clone, which the later commands then run."""
        if not Path("flashgen").exists():
            clone(Path.cwd())
        subprocess.run(["git", "apply"], input=block.text, text=True, check=True)
        os.environ["PYTHONPATH"] = str(Path.cwd())

    def c(self, block):
        """Builds it into a program, with the export that the page has made."""
        (launcher,) = (path.with_suffix(".c") for path in Path().glob("*/*.cu") if path.with_suffix(".h").exists())
        Path("block.c").write_text(
            f'#include <stdio.h>\n#include "{launcher.with_suffix(".h")}"\n'
            f"void call(void *q, void *k, void *v, void *o, void *workspace, void *stream) {{\n{block.text}}}\n"
            "int main(void) { return 0; }\n"
        )
        shell(f"gcc -std=c99 -Wall -Wextra -pedantic -Werror -o block block.c {launcher} -ldl")

    def dockerfile(self, block):
        """Carries it out with its absolute paths under a new root. The image must then serve what was put in it."""
        root, environment = Path("image").resolve(), dict(os.environ)
        rooted = re.sub(r"(?<=[ =])/", f"{root}/", block.text.replace("\\\n", ""))
        for instruction, _, rest in (line.partition(" ") for line in rooted.splitlines()):
            if instruction == "ENV":
                environment.update([rest.split("=", 1)])
            elif instruction == "COPY":
                source, folder = rest.split()
                Path(folder).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, folder)
            else:
                assert instruction == "RUN", f"nothing carries out {instruction}"
                shell(rest, environment)
        built = sorted(root.rglob("*.cubin"))
        shell(f'python -c "{SERVE_THE_IMAGE}"', environment)
        assert sorted(root.rglob("*.cubin")) == built, "the image compiled a kernel"


KINDS = {
    "": Reader.formula,
    "text": Reader.text,
    "cuda": Reader.cuda,
    "sh": Reader.sh,
    "python": Reader.python,
    "diff": Reader.diff,
    "c": Reader.c,
    "dockerfile": Reader.dockerfile,
}

if __name__ == "__main__":
    Reader(Page(sys.argv[1])).follow(sys.argv[2:])
