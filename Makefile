PYTHON ?= python3
# PYTHON creates this once, so give each its own: make test PYTHON=python3.15 VENV=.venv-3.15
VENV := .venv
# Extra arguments for the command behind a target: make run ARGS="--port 9000"
ARGS ?=
# More than the cores, since most tests wait for a server process.
TEST_WORKERS ?= 4
# The library, the streaming path, and what depends most on the standard library's version.
QUICK_TESTS := tests/common tests/stream tests/providers/encoding tests/providers/transport \
	tests/gateway/test_streaming.py tests/api/compat/test_requests.py tests/cli/test_chat.py \
	tests/server/test_shutdown.py tests/sessions/test_agent_loop.py tests/storage/streams/test_resume.py

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PINS := pyproject.toml constraints.txt
TOO_OLD := streamweir needs Python 3.11 or newer. Name one: make PYTHON=python3.12

.PHONY: help run test test-quick lint format bench openapi settings-reference constraints

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-13s %s\n", $$1, $$2}'

run: $(VENV)/.runtime ## Set up and serve
	$(BIN)/streamweir serve $(ARGS)

test: $(VENV)/.dev ## Set up and run the tests
	$(BIN)/python -m pytest --numprocesses $(TEST_WORKERS) --dist loadfile $(ARGS)

test-quick: ## Run about a minute of the tests
	$(MAKE) test ARGS="$(QUICK_TESTS) $(ARGS)"

lint: $(VENV)/.dev ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev ## Format the code and sort its imports
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.runtime bench/.venv/.peers ## Measure the gateway beside its peers (Linux)
	bench/.venv/bin/python -m bench.compare --gateway $(BIN)/streamweir $(ARGS)

# Any other file of bench/: make bench-parser, make bench-sizes ARGS=--memory
bench-%: $(VENV)/.dev
	$(BIN)/python -m bench.$* $(ARGS)

openapi: $(VENV)/.dev ## Regenerate the OpenAPI file and the TypeScript declarations
	$(BIN)/python -m streamweir.api.openapi > openapi/openapi.json
	$(BIN)/python openapi/typescript.py

settings-reference: $(VENV)/.dev ## Regenerate docs/reference/settings.md from the settings models
	$(BIN)/python docs/generate_settings.py > docs/reference/settings.md

# Pins that still fit are kept. To move them all: make constraints ARGS=--upgrade
constraints: $(VENV)/.uv ## Pin what pyproject.toml asks for, on every platform
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)

$(VENV)/.created bench/.venv/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "$(TOO_OLD)" >&2; exit 1; }
	$(PYTHON) -m venv $(@D)
	@touch $@

$(VENV)/.runtime: $(PINS) | $(VENV)/.created
	$(BIN)/python $(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(PINS) | $(VENV)/.created
	$(BIN)/python $(INSTALL) --editable '.[all,dev]'
	@touch $@ $(VENV)/.runtime

# Unconstrained, because this is the way out when the pins no longer fit pyproject.toml.
$(VENV)/.uv: | $(VENV)/.created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	@touch $@

bench/.venv/.peers: bench/requirements.txt | bench/.venv/.created
	bench/.venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
