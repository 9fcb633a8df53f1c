PYTHON_VERSION := $(shell cat .python-version)
PYTHON := python$(PYTHON_VERSION)
BIN := .venv/bin
READY := .venv/ready
PIP_INSTALL := $(BIN)/pip install --quiet --only-binary :all: -c constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow lint

demo: $(READY)
	$(BIN)/dynrecon demo

test: $(READY)-dev
	$(PYTEST) -m "not slow"

test-slow: $(READY)-dev
	$(PYTEST) -m slow

lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/$(PYTHON):
	@$(PYTHON) -c "" 2>/dev/null || { echo "$(PYTHON) was not found: install it from python.org, or with 'uv python install $(PYTHON_VERSION)'." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/$(PYTHON)
	$(PIP_INSTALL) -e .
	touch $@

$(READY)-dev: $(READY)
	$(PIP_INSTALL) -e ".[dev]"
	touch $@
