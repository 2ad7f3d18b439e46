"""Forwards requests and responses between a client and a provider that use the same API."""
