"""Implements `.ci/gpu`, which checks and times a checkout on one GPU, and `.ci/gpu-results`, which records that."""

__all__: list[str] = []
