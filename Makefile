# The first python3 that is 3.14 or later. Outside this directory, pyenv ignores .python-version, which it may not have.
PRINT_EXECUTABLE := -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null
PYTHON ?= $(shell python3 $(PRINT_EXECUTABLE) || { cd /; for name in python3 python3.15 python3.14; do $$name $(PRINT_EXECUTABLE) && break; done; })
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint loadtest image pins smoke-arm smoke-windows

demo: $(VENV)/.product
	$(BIN)/margrave demo

test: $(VENV)/.development
	$(BIN)/pytest --numprocesses 2 --dist loadfile

smoke-arm smoke-windows:
	.ci/smoke $(@:smoke-%=%)

lint: $(VENV)/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --strict --follow-imports silent --cache-dir .mypy_cache/strict tests/typing
	$(BIN)/lint-imports

loadtest: $(VENV)/.development
	$(BIN)/python loadtests/local.py $(ARGS)

image: $(VENV)/.development
	PYTHONPATH=tests $(BIN)/python -m deploy.image $(ARGS)

pins:
	uv pip compile pyproject.toml --python-version 3.14 --all-extras --universal --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/python:
	$(or $(PYTHON),$(error Python 3.14 or later was not found. Install it, or give PYTHON=/path/to/python)) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cloud,cluster,onnx,loadtest,test,lint]'
	touch $@ $(VENV)/.product
