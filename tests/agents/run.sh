#!/bin/sh
# Runs the agent tests in a network namespace that has only loopback.
# Usage: AGENT_CLI_DIRECTORY=.../node_modules/.bin tests/agents/run.sh [pytest options]
set -eu
: "${AGENT_CLI_DIRECTORY:?must name the directory that has claude, codex and gemini}"
cd "$(dirname "$0")/../.."
# The PID namespace ends any process that an agent leaves running.
exec unshare --map-root-user --net --pid --kill-child --mount-proc \
    sh -c 'ip link set lo up && exec "$0" -m pytest tests/agents "$@"' "${PYTHON:-.venv/bin/python}" "$@"
