"""Checks whether flashgen works on this machine, and finds the first thing that goes wrong."""

from flashgen.doctor.finding import Finding
from flashgen.doctor.machine import has_no_gpu, survey, versions
from flashgen.doctor.probes import run_probes

__all__ = ["Finding", "has_no_gpu", "run_probes", "survey", "versions"]
