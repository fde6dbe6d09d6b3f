# ONNX Runtime has no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
# The release that is tested. Another build goes in as TORCH=...
TORCH ?= torch==2.16.0
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
# Most installed files are never imported, so each is compiled at its first use, and then kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest gpu-check

demo: .venv/installed
	$(BIN)/python train.py demo

test: lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

# Flags go in as ARGS="...", and ARGS=--help lists them.
gpu-check: .venv/installed
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable ".[dev]"
	touch $@
