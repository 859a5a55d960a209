PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench faults install

install: .venv/installed

# Each demo starts afresh, in a folder of its own.
demo: .venv/installed
	$(BIN)/deepspeed launchers/train.py --ds_config ds_configs/zero3_ulysses.json output_dir=runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed-dev
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.run $(ARGS)

faults: .venv/installed-dev
	$(BIN)/python -m benchmarks.faults $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
