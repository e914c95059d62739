"""Benchmarks flashgen against other libraries (its peers) with the same inputs and timer, and checks every output."""

from flashgen.bench.peers import PEERS
from flashgen.bench.results import FLASHGEN, Cell, Entry, Report
from flashgen.bench.session import Session
from flashgen.bench.suites import Suite, suite_for

__all__ = ["FLASHGEN", "PEERS", "Cell", "Entry", "Report", "Session", "Suite", "suite_for"]
