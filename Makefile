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

# CUDA is built for this machine's GPUs. Without one, the tests still compile it, for the two
# architectures whose machine code is counted.
COUNTED_ARCHS := 8.0 9.0
GPU_ARCHS := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
                            | grep -E '^[0-9]+\.[0-9]+$$'))
export TORCH_CUDA_ARCH_LIST ?= $(or $(GPU_ARCHS),$(COUNTED_ARCHS))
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
# $(call conda_create,FOLDER)
conda_create = micromamba create --quiet --yes --override-channels --channel conda-forge \
  --prefix $(abspath $(1))
CTEST := ctest --output-on-failure --no-tests=error --parallel $(CORES)
# $(call sources,PATTERN...) includes the files that git does not track yet.
sources = $(wildcard $(shell git ls-files --cached --others --exclude-standard $(1)))
CPP_SOURCES = $(call sources,'*.h' '*.c' '*.cpp' '*.cuh' '*.cu')

.NOTPARALLEL:
.PRECIOUS: $(VENV)/.group-%

.PHONY: help
help:
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) 'pip>=25.1'
	@touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	@echo "Installing the '$*' packages into $(VENV) (PyTorch takes minutes the first time)"
	@$(PIP_INSTALL) --group $*
	@touch $@

$(VENV)/.group-mmcv-lite: PIP_INSTALL += --no-deps

.PHONY: install
install: $(call packages,build) ## Build the package into the virtual environment
	@echo "Building deformkit (the kernels take minutes the first time)"
	@$(call install_package,$(if $(GPU_ARCHS),$(CUDA),OFF),OFF)

# mmengine imports yapf, whose first import writes a cache that another worker may read half written.
FILL_YAPF_CACHE := -c 'import yapf'
.PHONY: install-for-tests
install-for-tests: $(call packages,test mmcv-lite)
	@echo "Building deformkit and its C++ tests (minutes the first time)"
	@$(call install_package,$(CUDA),ON)
	@$(BIN)/python $(FILL_YAPF_CACHE)

.PHONY: demo
demo: $(call packages,demo) install ## Learn to align two views of a photograph; writes demo.png
	$(BIN)/python examples/align_views.py $(ARGS)

.PHONY: bench
bench: $(call packages,bench) install ## Time the operators beside dense convolution and the peers
	$(BIN)/python -m benchmarks $(ARGS)

.PHONY: docs
docs: $(call packages,docs) ## Build the manual as a site in build/site; fails on a broken link
	$(BIN)/zensical build --clean --strict

.PHONY: test
test: test-cpp test-python test-emulated ## Run the C++ and the Python tests

.PHONY: test-cpp
test-cpp: install-for-tests
	$(CTEST) --test-dir $(BUILD)

# The workers share the cores, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n auto --maxprocesses 4
GPU_ONLY_TESTS := runtime/test_cuda_gpu.py runtime/test_cuda_failures.py
ON_GPU := -p gpu_selection --device cuda
# With a GPU, the tests that take a device run a second time, on it.
.PHONY: test-python
test-python: install-for-tests
	$(PYTEST) $(addprefix --deselect tests/python/,$(GPU_ONLY_TESTS)) $(ARGS)
	$(if $(and $(GPU_ARCHS),$(filter-out OFF,$(CUDA))),$(PYTEST) $(ON_GPU) $(ARGS))

# Without one, the quickest of them run on emulated GPUs, once for each way of calling the kernels.
# The self-check is slow there, so only the tests of it turn it on.
EMULATED_TESTS ?= $(GPU_ONLY_TESTS) $(patsubst %,runtime/test_%.py,freed_storage spoiled_calls) \
  $(patsubst %,conv/test_conv_%.py,errors extremes layouts pytorch) \
  $(patsubst %,gather/test_gather_%.py,errors values) \
  compat/patches/test_patch_torchvision.py tools/test_explain.py \
  compat/test_compat_family.py::test_levels_that_do_not_follow_one_another_are_refused
EMULATED_WAYS = $(if $(GPU_ARCHS),,$(dir $(wildcard $(abspath $(BUILD))/tests/cuda/pytorch/*/*.so)))
.PHONY: test-emulated
test-emulated: install-for-tests ## Run the GPU's Python tests on the emulator
	@$(if $(EMULATED_WAYS),,echo "The emulated GPUs need Linux, PyTorch built for CUDA, and no real GPU")
	for way in $(EMULATED_WAYS); do \
	  DEFORMKIT_EMULATED=$$way PYTHONPATH=$(CURDIR)/tests/cuda/pytorch DEFORMKIT_SELF_CHECK=0 \
	  $(PYTEST) $(ON_GPU) -k 'not portable-path' $(addprefix tests/python/,$(EMULATED_TESTS)) \
	  $(ARGS) || exit; done

.PHONY: check-gpu-code
check-gpu-code: TORCH_CUDA_ARCH_LIST := $(COUNTED_ARCHS)
check-gpu-code: $(call packages,disassembler) install-for-tests ## Count the CUDA kernels' machine code
	PATH="$$(echo $(abspath $(VENV))/lib/python*/site-packages/nvidia/cu13/bin):$$PATH" \
	  $(BIN)/python tools/check_gpu_code.py $(BUILD)/src/cuda/libdeformkit_cuda.so

# TORCH=2.7 chooses another release. uv finds or fetches a Python for which 2.1 has wheels.
OLDEST_TORCH := 2.1
TORCH ?= $(OLDEST_TORCH)
TORCH_PYTHON ?= 3.11
OLDER := build/torch-$(TORCH)
$(OLDER)/.created: pyproject.toml | $(call packages,uv)
	$(UV) venv --quiet --clear --python $(TORCH_PYTHON) $(OLDER)
	$(UV) pip install --quiet --python $(OLDER) 'torch==$(TORCH).*' --group older-torch
	$(UV) pip install --quiet --python $(OLDER) --no-deps --group mmcv-lite
	@touch $@

# The tests that lean most on PyTorch's internals, with the very libraries that `make test` built.
OLDEST_TESTS ?= @tests/packaging/oldest_torch_tests.txt
OLDER_PYTHON := env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=PASSIVE \
  PYTHONPATH=$(abspath $(OLDER))/package:tests/python/helpers $(OLDER)/bin/python
.PHONY: test-oldest-torch
test-oldest-torch: install-for-tests $(OLDER)/.created ## Run a part of the tests on PyTorch 2.1, or on TORCH
	rm -rf $(OLDER)/package $(OLDER)/saved && mkdir $(OLDER)/package
	cp -r python/deformkit $(OLDER)/package
	cp $(VENV)/lib/python*/site-packages/deformkit/*.so $(OLDER)/package/deformkit
	@$(OLDER_PYTHON) $(FILL_YAPF_CACHE)
	$(OLDER_PYTHON) -m pytest -n auto --maxprocesses 4 $(OLDEST_TESTS) $(ARGS)
	$(OLDER_PYTHON) tests/python/saved/saved_files.py $(OLDER)/saved
	SAVED_FILES=$(OLDER)/saved $(BIN)/python -m pytest tests/python/saved/against_older_torch.py

.PHONY: test-first-stable-torch
test-first-stable-torch: ## Run them, and the GPU's products, on PyTorch 2.10: the binding's oldest
	$(MAKE) test-oldest-torch TORCH=2.10
	LD_LIBRARY_PATH="$$(echo $(CURDIR)/build/torch-2.10/lib/python*/site-packages/torch/lib)" \
	  $(BUILD)/tests/cuda/deformkit_products_tests --gtest_brief=1

.PHONY: test-large
test-large: install-for-tests ## Run the tests that take minutes or many GiB
	$(BIN)/python -m pytest -m large $(ARGS)

MMCV_ENV := build/mmcv-env
$(MMCV_ENV)/.created:
	@command -v micromamba >/dev/null || { echo "This target needs micromamba on the PATH"; exit 1; }
	$(call conda_create,$(@D)) python=3.11 'mmcv=2.2.0=cpu*' 'pytorch=2.10.*=cpu*' \
	  'torchvision=*=cpu*' pip pytest
	$(MMCV_ENV)/bin/python -m pip install --quiet onnx onnxruntime onnxscript opencv-python-headless
	@touch $@

# The wheel is built against the virtual environment's PyTorch, and runs on the oldest one.
.PHONY: test-mmcv
test-mmcv: $(call packages,build) $(MMCV_ENV)/.created ## Compare with mmcv 2.2.0 on PyTorch 2.10
	rm -rf build/mmcv-dist
	$(BIN)/python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/mmcv-dist \
	  -Cbuild-dir=build/mmcv-wheel -Ccmake.define.DEFORMKIT_CUDA=OFF \
	  -Ccmake.define.DEFORMKIT_WERROR=$(WERROR) .
	$(MMCV_ENV)/bin/python -m pip install --quiet --force-reinstall --no-deps build/mmcv-dist/*.whl
	$(MMCV_ENV)/bin/python -m pytest $(addprefix tests/python/compat/,against_mmcv.py \
	  against_mmcv_kernels.py test_detection_kernels.py \
	  test_compat_conv.py test_compat_family.py patches/test_patch_mmcv.py \
	  patches/test_patch_mutants.py::test_mmcv patches/test_patch_torchvision.py) $(ARGS)

build/projects/.installed: pyproject.toml | $(VENV)/.created
	rm -rf $(@D)
	$(PIP_INSTALL) --no-deps --no-compile --target $(@D) --group projects
	@touch $@

.PHONY: test-projects
test-projects: install-for-tests build/projects/.installed ## Patch mmdetection, Ultralytics and others
	PYTHONPATH=build/projects $(BIN)/python -m pytest tests/python/compat/against_projects.py \
	  tests/python/compat/against_mmdet_configs.py $(ARGS)

build/deploy/.installed: pyproject.toml | $(VENV)/.created
	rm -rf $(@D)
	$(PIP_INSTALL) --no-deps --no-compile --target $(@D) --group deploy
	@touch $@

.PHONY: test-deploy
test-deploy: install-for-tests build/deploy/.installed ## Run exported models in other programs
	PYTHONPATH=build/deploy $(PYTEST) tests/python/deploy/against_*.py $(ARGS)

# $(call configure,PRESET) sets up build/PRESET, as CMakePresets.json describes it.
configure = cmake --preset $(1) --log-level=WARNING -DDEFORMKIT_WERROR=$(WERROR)
# $(call test_cpu_library,FOLDER) leaves out the CUDA emulator, which is slow to compile.
test_cpu_library = cmake --build build/$(1) --target tests/cpp/all && \
  $(CTEST) --test-dir build/$(1)/tests/cpp

.PHONY: test-sanitize
test-sanitize: $(call packages,cmake) ## Run the C++ tests under ASan and UBSan
	$(call configure,sanitize)
	cmake --build build/sanitize
	$(CTEST) --test-dir build/sanitize

.PHONY: test-tsan
test-tsan: $(call packages,cmake) ## Run the CPU library's tests under ThreadSanitizer
	$(call configure,tsan)
	$(call test_cpu_library,tsan)

.PHONY: test-clang
test-clang: $(call packages,cmake) ## Run them built by clang, as another project's subdirectory
	$(call configure,clang) -S tests/packaging/parent
	cmake --build build/clang --target deformkit/tests/cpp/all find_shift
	$(CTEST) --test-dir build/clang/deformkit/tests/cpp
	build/clang/example/find_shift

.PHONY: test-wide
test-wide: $(call packages,cmake) ## Run them with AVX-512's vector widths, built from AVX2
	$(call configure,wide)
	export DEFORMKIT_CPU_ISA=avx512 GTEST_FILTER='*/avx512*' && $(call test_cpu_library,wide)

# The compilers of the Linux wheels. On x86-64 it is GCC 12, with which the kernels are tuned.
MANYLINUX := build/manylinux-compilers
$(MANYLINUX)/.created:
	$(call conda_create,$(@D)) gxx_impl_linux-64=12 sysroot_linux-64=2.28 \
	  gxx_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28
	@# They would write their own folder into every library that they link.
	sed -i 's/%{!static:-rpath [^}]*}//' $(@D)/lib/gcc/*/*/specs
	@touch $@

build/arm-gtest/installed: $(MANYLINUX)/.created | $(call packages,cmake)
	cmake -S /usr/src/googletest -B $(@D) --log-level=WARNING -DBUILD_GMOCK=OFF -Wno-deprecated \
	  --toolchain $(CURDIR)/cmake/toolchains/manylinux_2_28_aarch64.cmake
	cmake --build $(@D)
	cmake --install $(@D) --prefix $@ >/dev/null

.PHONY: test-arm
test-arm: build/arm-gtest/installed ## Run them on an emulated 64-bit Arm CPU, with NEON
	$(call configure,arm)
	export DEFORMKIT_CPU_ISA=neon && $(call test_cpu_library,arm)

# $(call picks_on_x86,QEMU_CPU,SET) checks that the CPU gets that set's kernels.
picks_on_x86 = qemu-x86_64 -cpu $(1),check=off $(BUILD)/tests/cpp/deformkit_example \
  | grep 'with the $(2) kernels'
# $(call test_on_x86,QEMU_CPU,SET,FLAGS) tests them too.
test_on_x86 = $(picks_on_x86) && for tests in $(BUILD)/tests/cpp/deformkit_*_tests; do \
  qemu-x86_64 -cpu $(1),check=off $$tests --gtest_brief=1 $(3) || exit; done
HYGON := Dhyana
ZHAOXIN := 'Haswell,vendor=CentaurHauls,family=7' 'Haswell,vendor=  Shanghai  ,family=7'
PART_OF_AVX2 := Haswell,-fma Haswell,-f16c Haswell,-xsave

.PHONY: test-old-cpus
test-old-cpus: install-for-tests ## Run them on emulated x86 CPUs without AVX-512, and without AVX
	for cpu in $(HYGON) $(ZHAOXIN); do $(call picks_on_x86,"$$cpu",avx2) || exit; done
	for cpu in $(PART_OF_AVX2); do $(call picks_on_x86,"$$cpu",baseline) || exit; done
	$(call test_on_x86,Haswell,avx2,--gtest_filter='-*/baseline')
	$(call test_on_x86,qemu64,baseline)

# $(call check_cuda_build,PRESET)
define check_cuda_build
cmake --preset $(1) --log-level=WARNING
cmake --build build/$(1) --target deformkit_cuda_kernels
$(BIN)/python tools/check_ptxas.py build/$(1)
endef

.PHONY: test-cuda-archs
test-cuda-archs: $(call packages,cmake) ## Build the CUDA kernels for every GPU that nvcc knows
	$(call check_cuda_build,cuda-archs)

CUDA12 := $(abspath build/cuda12-toolkit)
$(CUDA12)/bin/nvcc:
	$(call conda_create,$(CUDA12)) cuda-nvcc-impl=12.9 cuda-cudart-static=12.9 libcublas-dev=12.9

.PHONY: test-cuda-old
test-cuda-old: $(call packages,cmake) $(CUDA12)/bin/nvcc ## Build them for old GPUs (needs micromamba)
	$(call check_cuda_build,cuda-old)

.PHONY: rehearse-gpu
rehearse-gpu: $(call packages,test) ## Run every step of tools/gpu_check.sh that needs no GPU
	PYTHON=$(BIN)/python DEFORMKIT_CUDA=$(CUDA) SKBUILD_CMAKE_DEFINE=DEFORMKIT_WERROR=$(WERROR) \
	  tools/gpu_check.sh build/gpu-rehearsal --rehearse $(ARGS)

.PHONY: lint
lint: lint-python lint-cpp ## Run ruff, the import checks, mypy, clang-format and clang-tidy

.PHONY: lint-python
lint-python: $(call packages,lint)
	ruff check
	ruff format --check
	PYTHONPATH=python lint-imports --no-logo --no-cache
	$(BIN)/python tools/check_internals.py
	mypy

.PHONY: lint-cpp
lint-cpp: $(call packages,build)
	@echo "clang-format --dry-run"
	@clang-format --dry-run --Werror $(CPP_SOURCES)
	cmake --preset lint --log-level=WARNING -DDEFORMKIT_CUDA=$(CUDA) -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/python tools/clang_tidy.py build/lint $(ARGS)

.PHONY: format
format: $(call packages,lint) ## Format every source file
	ruff check --select I --fix
	ruff format
	@clang-format -i $(CPP_SOURCES)

.PHONY: check-all
check-all: lint test test-oldest-torch test-large test-mmcv ## Run the linters and all the tests
check-all: test-first-stable-torch
check-all: test-sanitize test-tsan test-clang test-wide test-arm test-old-cpus
check-all: test-deploy test-projects check-gpu-code test-cuda-archs test-cuda-old rehearse-gpu

FUZZ_SECONDS ?= 1200
.PHONY: fuzz
fuzz: $(call packages,cmake) ## Run libFuzzer on the C++ API under ASan and UBSan, for 20 minutes
	$(call configure,fuzz)
	cmake --build build/fuzz --target deformkit_fuzzer
	$(BIN)/python tools/fuzz.py build/fuzz/tests/cpp/fuzz/deformkit_fuzzer $(FUZZ_SECONDS) $(ARGS)

.PHONY: clean
clean: ## Remove what was built; the virtual environment stays
	rm -rf build dist

include tools/release.mk
# Each further distribution brings its own targets.
include $(wildcard packages/*/*.mk)
