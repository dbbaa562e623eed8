PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint benchmark gpu-check

demo: .venv/with-examples
	$(BIN)/python examples/train_gpt.py --optimizer kl-shampoo adamw --plot out/demo.png

test: .venv/with-dev
	$(BIN)/python -m pytest -q -n 2

test-slow: .venv/with-dev
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: .venv/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/with-benchmarks
	$(BIN)/python -m examples.benchmarks $(ARGS)

# Installs nothing, so that it runs offline. Without .venv, it takes torch from $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m examples.benchmarks.gpu_check $(ARGS)

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
