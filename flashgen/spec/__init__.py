"""Attention described as data: its precisions, its arrays and numbers, its features, and its classes of problems."""
