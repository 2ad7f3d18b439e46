"""Stored conversations, and the agent loop that runs over them. A prompt passes through:

service       the only entry point for the routes
run_manager   acquires the session's lease and starts a run, or queues the prompt
run_input     applies a prompt or tool results to the session
agent/        the loop over turns, and the generation of one message with retries
compaction/   keeps the context within the model's window, before each attempt
guardrails/   stream rules and the edit guard, on each delta
tools/        validates tool calls, and executes those of MCP servers
persistence/  the session log and the leases in the database

These share `session` (the conversation in memory), `run` (one run's state) and `run_control`.
`options` validates a caller's session options, and `config_validation` the operator's settings.
"""
