"""Describes attention as data: its dtypes, its arrays and scalars, and its features."""
