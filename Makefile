PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint

demo: .venv/installed
	$(BIN)/cbn-mmdet demo

# One thread each: two test processes that both use every core are ten times slower.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

test-slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --only-binary=:all: -c constraints.txt -e '.[standalone,dev]'
	touch $@
