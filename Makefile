# Every target sets up what it needs: a virtual environment, packages from PyPI and a build.
# A second run redoes only what has changed. `make` alone lists the targets.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

CORES := $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(CORES)
export CMAKE_GENERATOR ?= Ninja
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

# CUDA is built for this machine's GPUs. Without one, the tests still compile it, for an A100.
GPU_ARCHS := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
                            | grep -E '^[0-9]+\.[0-9]+$$'))
export TORCH_CUDA_ARCH_LIST ?= $(or $(GPU_ARCHS),8.0)
CUDA ?= AUTO
WERROR ?= OFF

# The package and the C++ tests share one build folder, so the kernels compile once for both.
BUILD := build/editable
# $(call install_package,DEFORMKIT_CUDA,DEFORMKIT_BUILD_TESTS)
install_package = $(PIP_INSTALL) --no-build-isolation --no-deps -Cbuild-dir=$(BUILD) \
  -Ccmake.define.DEFORMKIT_CUDA=$(1) -Ccmake.define.DEFORMKIT_BUILD_TESTS=$(2) \
  -Ccmake.define.DEFORMKIT_WERROR=$(WERROR) --editable .
# $(call packages,GROUP...) as a prerequisite installs those dependency groups of pyproject.toml.
packages = $(patsubst %,$(VENV)/.group-%,$(1))
CTEST := ctest --output-on-failure --no-tests=error --parallel $(CORES)
# $(call sources,PATTERN...) includes the files that git does not track yet.
sources = $(wildcard $(shell git ls-files --cached --others --exclude-standard $(1)))
CPP_SOURCES = $(call sources,'*.h' '*.cpp' '*.cuh' '*.cu')

.NOTPARALLEL:
.PRECIOUS: $(VENV)/.group-%

.PHONY: help
help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) 'pip>=25.1'
	@touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	@echo "Installing the '$*' packages into $(VENV) (PyTorch takes minutes the first time)"
	@$(PIP_INSTALL) --group $*
	@touch $@

.PHONY: install
install: $(call packages,build) ## Build the package into the virtual environment
	@echo "Building deformkit (the kernels take minutes the first time)"
	@$(call install_package,$(if $(GPU_ARCHS),$(CUDA),OFF),OFF)

.PHONY: install-for-tests
install-for-tests: $(call packages,test)
	@echo "Building deformkit and its C++ tests (minutes the first time)"
	@$(call install_package,$(CUDA),ON)

.PHONY: demo
demo: $(call packages,demo) install ## Learn to align two views of a photograph; writes demo.png
	$(BIN)/python examples/align_views.py $(ARGS)

.PHONY: bench
bench: $(call packages,bench) install ## Time the operators beside dense convolution and the peers
	$(BIN)/python -m deformkit bench $(ARGS)

.PHONY: test
test: test-cpp test-python ## Run the C++ and the Python tests

.PHONY: test-cpp
test-cpp: install-for-tests
	$(CTEST) --test-dir $(BUILD)

.PHONY: test-python
test-python: install-for-tests
	$(BIN)/python -m pytest $(ARGS)

.PHONY: test-large
test-large: install-for-tests ## Run the tests that take minutes or many GiB
	$(BIN)/python -m pytest -m large $(ARGS)

.PHONY: test-sanitize
test-sanitize: $(call packages,cmake) ## Run the C++ tests under ASan and UBSan
	cmake -S . -B build/sanitize --log-level=WARNING -DDEFORMKIT_BUILD_TESTS=ON -DDEFORMKIT_CUDA=OFF \
	  -DDEFORMKIT_SANITIZE=address,undefined -DCMAKE_CXX_FLAGS_RELEASE="-O1 -g1"
	cmake --build build/sanitize
	$(CTEST) --test-dir build/sanitize

.PHONY: lint
lint: lint-python lint-cpp ## Run ruff, mypy, clang-format and clang-tidy

.PHONY: lint-python
lint-python: $(call packages,lint)
	ruff check
	ruff format --check
	mypy

.PHONY: lint-cpp
lint-cpp: $(call packages,build)
	@echo "clang-format --dry-run"
	@clang-format --dry-run --Werror $(CPP_SOURCES)
	cmake -S . -B build/lint --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DDEFORMKIT_BUILD_TESTS=ON -DDEFORMKIT_BUILD_TORCH=ON -DDEFORMKIT_CUDA=$(CUDA) \
	  -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/python tools/clang_tidy.py build/lint $(ARGS)

.PHONY: format
format: $(call packages,lint) ## Format every source file
	ruff check --select I --fix
	ruff format
	@clang-format -i $(CPP_SOURCES)

.PHONY: check-all
check-all: lint test test-sanitize test-large ## Run every check that needs no GPU

.PHONY: clean
clean: ## Remove what was built; the virtual environment stays
	rm -rf build dist
