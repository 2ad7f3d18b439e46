"""The request log: an entry for each model call and refusal, and their statistics."""
