"""Runs one stage. `.ci/gpu` calls it as `python -m flashgen.hardware_run STAGE FOLDER SECONDS full|tiny`."""

import faulthandler
import signal
import sys
import time
from pathlib import Path

from flashgen.errors import FlashgenError
from flashgen.hardware_run.limits import Outcome

SHUTDOWN_SECONDS = 12  # reserved at the end of the limit, for ending the workers and saving the results


def run_stage(stage: str, folder: str, seconds: str, size: str) -> Outcome:
    end = time.monotonic() + max(int(seconds) - SHUTDOWN_SECONDS, int(seconds) / 2)
    from flashgen.hardware_run import checks, probe, speeds, table
    from flashgen.hardware_run.run import StageContext

    stages = {"probe": probe.probe, **checks.STAGES, **speeds.STAGES, "table": table.tables}
    with StageContext(Path(folder), end, size == "tiny") as run:
        return stages[stage](run)


def main() -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGINT, chain=True)  # Python's own handler waits for a call into C to return
    try:
        return run_stage(*sys.argv[1:])
    except ModuleNotFoundError as error:
        print(f"{error}, so this stage did not run: install flashgen's dependencies.")
        return Outcome.TOOL_MISSING
    except FlashgenError as error:
        print(f"error: {error}")
        return Outcome.FAILED


if __name__ == "__main__":
    sys.exit(main())
