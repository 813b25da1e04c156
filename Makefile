PYTHON ?= python3
BIN := .venv/bin
# Some machines pin OpenBLAS to an old processor, which would slow the peers.
UNPINNED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE PATH="$(CURDIR)/$(BIN):$$PATH"

.PHONY: demo test lint docs pictures bench gpu notebooks

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.installed
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env docs build/docs

# The tests run each page's code in a folder of its own, where it leaves its pictures.
pictures: .venv/dev.installed
	mkdir -p build
	$(BIN)/python -m pytest -q tests/test_documents.py::test_the_code_on_a_page_runs --basetemp build/pages
	find build/pages -name '*.png' -exec cp {} docs ';'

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
