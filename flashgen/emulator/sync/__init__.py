"""Tracks ordering in kernels that use more than whole-block barriers: Hopper's, and any with named barriers."""
