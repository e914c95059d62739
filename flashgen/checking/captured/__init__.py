"""Inventing the arrays and numbers that a user's functions capture, since a record holds only their graphs."""
