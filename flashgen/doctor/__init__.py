"""Checks whether flashgen works on this machine, and finds the first thing that goes wrong."""

from flashgen.doctor.finding import Finding
from flashgen.doctor.machine import check_machine, has_no_gpu, versions
from flashgen.doctor.probes import run_probes

__all__ = ["Finding", "check_machine", "has_no_gpu", "run_probes", "versions"]
