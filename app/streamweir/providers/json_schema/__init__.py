"""Converts a caller's JSON Schema to the dialect that a model accepts."""
