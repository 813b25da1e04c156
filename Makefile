PYTHON ?= python3
BIN := .venv/bin
# Some machines pin OpenBLAS to an old processor, which would slow the peers.
UNPINNED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE PATH="$(CURDIR)/$(BIN):$$PATH"

.PHONY: demo test lint bench gpu notebooks

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.installed
	$(UNPINNED) python -m benchmarks $(SECTIONS)

gpu: .venv/bench.installed
	$(UNPINNED) python -m benchmarks.gpu

notebooks: .venv/dev.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
