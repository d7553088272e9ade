PYTHON ?= python3
BIN := .venv/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test check lint drill recipes

demo: .venv/has-trainflow
	$(BIN)/python -m flows.pretrain --demo

test: lint
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder --durations 15

# Needs no server, and takes under a minute.
check: lint
	$(BIN)/pytest -n 2 -q -m "not slow"

drill: .venv/has-dev-tools
	$(BIN)/python -m benchmarks.drill

recipes: .venv/has-dev-tools
	$(BIN)/pytest tests/recipes.py

lint: .venv/has-dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-trainflow: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/has-dev-tools: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/has-trainflow
