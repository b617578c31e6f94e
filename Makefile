# `make demo` and `make test` set everything up on their own. See docs/development.md.

PYTHON ?= python3
TORCH ?= torch==2.11.*
BIN := .venv/bin
BUILD := build/dev
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: build demo test lint format bench bench-kernels clean

.venv/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(UV) '$(TORCH)' --group dev
	touch $@

build: .venv/ready
	@echo "Building the engine. The first time takes a few minutes."
	$(UV) --no-build-isolation --reinstall-package burnish --editable . \
	    -C build-dir=$(BUILD) -C cmake.define.BURNISH_DEVELOP=ON -C install.strip=false

demo: build
	$(BIN)/python examples/demo/run.py

test: build
	$(BIN)/cmake --build $(BUILD) --target burnish_tests
	$(BUILD)/burnish_tests --gtest_brief=1
	$(BIN)/pytest -q

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	git ls-files -co --exclude-standard '*.cpp' '*.h' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/python tools/tidy.py $(BUILD)

format: .venv/ready
	$(BIN)/ruff format
	git ls-files -co --exclude-standard '*.cpp' '*.h' | xargs $(BIN)/clang-format -i

# For example: make bench BENCH_ARGS='--data gsm8k.jsonl --modes full'
bench: bench-kernels
	$(BIN)/python benchmarks/sft.py $(BENCH_ARGS)

bench-kernels: build
	$(BIN)/cmake --build $(BUILD) --target burnish_kernel_bench
	$(BUILD)/burnish_kernel_bench

clean:
	rm -rf build
