"""Limits and budgets for each key, and the record of usage."""
