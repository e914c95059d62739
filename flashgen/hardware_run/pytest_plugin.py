"""Prints each failure when it happens. pytest does so only at its end, which a stuck test may prevent."""

from typing import Any


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)
