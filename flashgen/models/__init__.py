"""Derives a model's attention problems from its config."""

from flashgen.models.layers import Layer
from flashgen.models.model import Model, read_model
from flashgen.models.workload import ModelWorkload, workload

__all__ = ["Layer", "Model", "ModelWorkload", "read_model", "workload"]
