"""Embedding requests: each API's format, and the decoding of the vectors in a response."""
