PYTHON ?= python3
VENV ?= .venv
PINS ?= constraints.txt
# Another torch than the pinned one, for ROCm or an older driver. It stays until another is asked for.
#   make install TORCH_INDEX=https://download.pytorch.org/whl/cu126 TORCH_VERSION=2.9.1
TORCH_INDEX :=
TORCH_VERSION :=

BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet
# All the pins but torch's, which would undo that choice.
INSTALL := $(PIP) --constraint $(VENV)/pins.txt
TORCH := $(if $(TORCH_VERSION),torch==$(TORCH_VERSION),$(if $(TORCH_INDEX),torch>=2.9,$(shell grep '^torch==' $(PINS))))
TORCH += $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
OLDEST_TESTS := tests/training/test_gradients.py tests/training/test_resume.py tests/export/test_export.py \
	tests/training/test_engine.py

TEST_PACKAGES := $(VENV)/installed-dev $(VENV)/transformers4/installed $(VENV)/mistral_common/installed \
	$(VENV)/torchao/installed
# The test files are dealt to this many processes. With WORKERS=0, all run in pytest's own.
WORKERS ?= 2
PYTEST = $(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

.PHONY: demo test test-all test-cuda cuda-stub test-oldest lint docs docs-serve bench gpu-report faults models install always

install: $(VENV)/installed

# Each demo starts afresh, in a folder of its own.
demo: $(VENV)/installed
	$(BIN)/ulysft train --config examples/demo.yaml output_dir=runs/demo-$$(date +%Y%m%d-%H%M%S)

# The quick tests, which include gradient and resume checks on two real ranks.
test: $(TEST_PACKAGES)
	$(PYTEST) -m 'not slow' $(ARGS)

# Every test that runs on CPUs. Many of the slow ones mostly wait, so a third worker helps even on two cores.
test-all: WORKERS = 3
test-all: $(TEST_PACKAGES)
	$(PYTEST) $(ARGS)

# Tests the CUDA code path: on this machine's GPUs if torch sees any, and otherwise on the stub (tests/cuda/README.md).
test-cuda: $(VENV)/installed-dev
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(BIN)/python -m pytest -m 'gpu or cuda' $(ARGS); \
	else \
		$(MAKE) cuda-stub && $(PYTEST) tests/cuda --cuda-stub=$(VENV)/cuda_torch $(ARGS); \
	fi

cuda-stub: $(VENV)/cuda_torch/installed $(VENV)/fla_core/installed $(VENV)/torchao/installed

# With a compile cache of its own: two environments that share one rebuild DeepSpeed's optimizer in turn.
test-oldest:
	TORCH_EXTENSIONS_DIR=$(CURDIR)/.venv-oldest/torch_extensions $(MAKE) test-all VENV=.venv-oldest PINS=constraints-oldest.txt \
		TORCH_VERSION=$$(sed -n 's/^torch==//p' constraints-oldest.txt) EXTRAS=qlora,test ARGS="$(or $(ARGS),$(OLDEST_TESTS))"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the generated reference pages, and builds the manual into site/. A broken link or anchor is an error.
docs: $(VENV)/installed-dev
	$(BIN)/python -m doctools.generate
	$(BIN)/mkdocs build --strict

docs-serve: docs
	$(BIN)/mkdocs serve

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.run $(ARGS)

# In our environment, or else in that of PYTHON if it has DeepSpeed. Without a network, it uses what is there.
gpu-report:
	@python=$(BIN)/python; \
	if test -f $(VENV)/installed; then \
		test -f $(VENV)/installed-dev || PIP_RETRIES=0 $(MAKE) $(VENV)/installed-dev; \
	elif $(PYTHON) -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("deepspeed"))'; then \
		python=$(PYTHON); \
	else \
		$(MAKE) $(VENV)/installed-dev || exit; \
	fi; \
	$$python -m benchmarks.gpu_report $(ARGS)

faults: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.faults $(ARGS)

models: $(VENV)/installed
	$(BIN)/python -m benchmarks.models $(ARGS)

# `torch` holds what was asked for last, and `torch-chosen` says that the user asked.
$(VENV)/torch: always
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(if $(TORCH_INDEX)$(TORCH_VERSION),,test -f $@-chosen && exit;) \
	test "$$(cat $@ 2>/dev/null)" = '$(TORCH)' && exit; \
	echo 'Installing $(TORCH)'; \
	$(PIP) $(if $(TORCH_INDEX)$(TORCH_VERSION),--force-reinstall) $(foreach word,$(TORCH),'$(word)') && echo '$(TORCH)' > $@ \
	$(if $(TORCH_INDEX)$(TORCH_VERSION),&& touch $@-chosen)

$(VENV)/installed: pyproject.toml $(PINS) $(VENV)/torch
	grep -v '^torch==' $(PINS) > $(VENV)/pins.txt
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[$(or $(EXTRAS),dev)]'
	touch $@

# Packages that only some tests are to see. They lie beside ours, and share the rest.
$(VENV)/%/installed: tests/%.txt | $(VENV)/installed
	$(PIP) --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

# A CUDA build of torch, of about 5 GB, which only processes on the stub see.
$(VENV)/cuda_torch/installed: tests/cuda/requirements.txt | $(VENV)/installed
	$(INSTALL) --no-compile --upgrade --target $(@D) --requirement $<
	touch $@
