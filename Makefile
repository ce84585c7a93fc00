MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin

# The test tools are installed without bytecode, so that only what is imported gets compiled: once.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := CMakeLists.txt $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: serve test bench lint format build kernel-tests

serve: build
	$(BIN)/headstart serve $(MODEL) $(ARGS)

test:
	$(MAKE) --jobs 2 .venv/.test-tools kernel-tests
	$(MAKE) build
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

bench: .venv/.test-tools build
	$(BIN)/python benchmarks/compare.py $(MODEL) $(ARGS)

lint: .venv/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-cache

format: .venv/.test-tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

build: .venv/.built

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

.venv/.test-tools: pyproject.toml | $(BIN)/cmake
	$(BIN)/pip install --no-compile --editable '.[test]'
	touch $@ .venv/.built

$(BIN)/cmake: | $(BIN)/python
	$(BIN)/pip install --no-compile cmake ninja

# At a low priority, so that it takes only the time that pip leaves.
kernel-tests: | $(BIN)/cmake
	tests/native/install-emulators.sh
	PATH="$(CURDIR)/$(BIN):$$PATH" nice $(BIN)/python tests/native/builds.py
