"""Derives a model's attention problems from its config.json."""

from flashgen.models.layers import Layer
from flashgen.models.model import Model, read_model
from flashgen.models.workload import Workload, workload

__all__ = ["Layer", "Model", "Workload", "read_model", "workload"]
