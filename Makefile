PYTHON ?= python3
BIN := .venv/bin
# Nothing is compiled. rouge-score has no wheel, but is pure Python.
WHEELS_ONLY := --only-binary :all: --no-binary rouge-score
export LITELLM_LOCAL_MODEL_COST_MAP := True

.PHONY: setup test test-long lint demo constraints

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet $(WHEELS_ONLY) --constraint constraints.txt --editable '.[dev]'
	touch $@

test: setup
	$(BIN)/pytest -q

test-long: setup
	$(BIN)/pytest -q -m long

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	$(BIN)/python examples/quickstart.py

# Pins the latest releases for every supported Python and platform. It needs uv.
constraints:
	uv pip compile --quiet --upgrade --universal --all-extras --no-annotate --no-header pyproject.toml -o constraints.txt
