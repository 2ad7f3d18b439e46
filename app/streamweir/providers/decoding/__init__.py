"""Code shared by the decoders of all provider APIs. None of it does I/O."""
