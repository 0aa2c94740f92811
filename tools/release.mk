# The wheels and the sdist, and the checks that a release needs. The main Makefile includes this.

check-all: check-wheels test-linux-wheel test-windows check-workflow dist-check
check-all: test-released-docs

# The commit of the last release.
RELEASED := 5d29d4d
.PHONY: test-released-docs
test-released-docs: $(call packages,test mmcv-lite) install ## Run the last release's examples
	rm -rf build/released-docs && mkdir -p build/released-docs
	git archive $(RELEASED) README.md docs | tar -x -C build/released-docs
	$(BIN)/python -m pytest tests/python/project/against_released_docs.py $(ARGS)

# Each platform has a file in cmake/toolchains, and uv has a name of its own for it.
PLATFORMS := manylinux_2_28_x86_64 manylinux_2_28_aarch64 win_amd64 macosx_11_0_arm64
uv_platform.manylinux_2_28_x86_64 := x86_64-manylinux_2_28
uv_platform.manylinux_2_28_aarch64 := aarch64-manylinux_2_28
uv_platform.win_amd64 := x86_64-pc-windows-msvc
uv_platform.macosx_11_0_arm64 := aarch64-apple-darwin
torch.oldest := 'torch==$(OLDEST_TORCH).*' 'numpy<2'
# The first with the stable ABI, and so the oldest that loads the binding.
torch.first-stable := 'torch==2.10.*'
torch.newest := torch
# uv links one copy of each package into all these folders.
UV := UV_SYSTEM_CERTS=1 UV_PYTHON=$(BIN)/python MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv
# $(call install_for,PLATFORM,FOLDER)
install_for = $(UV) pip install --quiet --python-platform $(uv_platform.$(1)) --target $(2)

# The wheels are built against the newest PyTorch, whose headers pass on more of an error's cause.
build/torch/newest/%/torch/version.py: | $(call packages,dist)
	$(call install_for,$*,build/torch/newest/$*) --no-deps $(torch.newest)
build/torch/first-stable/%/torch/version.py: | $(call packages,dist)
	$(call install_for,$*,build/torch/first-stable/$*) --no-deps $(torch.first-stable)

WHEEL_CUDA := OFF
wheel-manylinux_2_28_x86_64: WHEEL_CUDA := ON
wheel-manylinux_2_28_x86_64: $(MANYLINUX)/.created $(CUDA12)/bin/nvcc
wheel-manylinux_2_28_aarch64: $(MANYLINUX)/.created
.PHONY: $(PLATFORMS:%=wheel-%)
$(PLATFORMS:%=wheel-%): wheel-%: build/torch/newest/%/torch/version.py $(call packages,dist)
	rm -f dist/*-$*.whl
	$(UV) build --wheel --no-build-isolation \
	  -Cbuild-dir=build/$* -Cwheel.tags=py3-none-$* \
	  -Ccmake.toolchain-file=$(CURDIR)/cmake/toolchains/$*.cmake \
	  -Ccmake.define.DEFORMKIT_TORCH_ROOT=$(abspath $(<D)) \
	  -Ccmake.define.DEFORMKIT_CUDA=$(WHEEL_CUDA) -Ccmake.define.DEFORMKIT_WERROR=$(WERROR)

.PHONY: sdist
sdist: $(call packages,dist)
	rm -f dist/*.tar.gz
	$(UV) build --sdist --no-build-isolation

.PHONY: wheels
wheels: sdist $(PLATFORMS:%=wheel-%) ## Write the sdist and the four wheels to dist/ (needs micromamba)

.PHONY: check-wheels
check-wheels: wheels $(PLATFORMS:%=build/torch/first-stable/%/torch/version.py)
check-wheels: ## Check their contents, tags, imported symbols and GPU code
	$(BIN)/python -m pytest tests/packaging/test_wheels.py $(ARGS)

# CUDA builds of PyTorch come from PyPI, and CPU-only ones from conda-forge.
WHEEL_ENVS := cuda-oldest cuda-first-stable cuda-newest cpu-oldest cpu-newest
conda.oldest := 'pytorch=$(OLDEST_TORCH).*=cpu*' 'numpy<2'
conda.newest := 'pytorch=*=cpu*'
TEST_PACKAGES := numpy pytest torchvision
.PRECIOUS: build/wheel-tests/cuda-%/.created build/wheel-tests/cpu-%/.created
build/wheel-tests/cuda-%/.created: | $(call packages,dist)
	$(UV) venv --quiet --clear $(@D)
	$(UV) pip install --quiet --python $(@D) $(torch.$*) $(TEST_PACKAGES)
	@touch $@
build/wheel-tests/cpu-%/.created:
	$(call conda_create,$(@D)) python=3.11 $(conda.$*) $(TEST_PACKAGES) pip scikit-build-core
	@touch $@

# The operator and bad-input tests, which need no compiler.
WHEEL_TESTS := @tests/packaging/wheel_tests.txt
test-wheel-cuda-first-stable test-wheel-cuda-newest: WHEEL_TESTS += \
  tests/python/runtime/test_cuda_library.py \
  --deselect tests/python/runtime/test_cuda_library.py::test_it_needs_only_the_stable_abi
.PHONY: test-linux-wheel $(WHEEL_ENVS:%=test-wheel-%)
test-linux-wheel: $(WHEEL_ENVS:%=test-wheel-%) ## Test the x86-64 wheel on five builds of PyTorch
$(WHEEL_ENVS:%=test-wheel-%): test-wheel-%: build/wheel-tests/%/.created wheel-manylinux_2_28_x86_64
	@# With no index, this fails unless the wheel takes the PyTorch that is there.
	$(UV) pip install --quiet --python $(<D)/bin/python --no-index --reinstall-package deformkit \
	  dist/*_x86_64.whl
	! ls $(<D)/bin | grep -E '^(.*-)?(cc|gcc|[cg]\+\+|clang|nvcc)$$'
	env -i PATH=$(abspath $(<D))/bin python -m pytest $(WHEEL_TESTS) $(ARGS)

WINDOWS := build/wheel-tests/windows
# With Wine's own C and C++ runtimes, PyTorch's exceptions corrupt the heap. Its OpenMP cannot read
# the processor's topology there.
WINE := WINEPREFIX=$(abspath $(WINDOWS))/wine WINEDEBUG=-all KMP_AFFINITY=disabled \
  WINEDLLOVERRIDES='ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;mscoree,mshtml=' wine
# Under Wine 8, Python cannot start with a file as its output.
WINDOWS_PYTHON := bash -o pipefail -c '"$$@" 2>&1 | cat' -- \
  env -u PYTHONDONTWRITEBYTECODE $(WINE) $(WINDOWS)/python.exe
$(WINDOWS)/.created: | $(call packages,dist)
	$(call conda_create,$(@D)) --platform win-64 python=3.11
	$(call install_for,win_amd64,$(@D)/Lib/site-packages) --python-version 3.11 \
	  $(torch.first-stable) $(TEST_PACKAGES)
	$(WINE) winecfg -v win10
	@touch $@

.PHONY: test-windows
test-windows: $(WINDOWS)/.created wheel-win_amd64 ## Test the Windows wheel, under Wine
	$(call install_for,win_amd64,$(WINDOWS)/Lib/site-packages) --no-deps --reinstall dist/*-win_amd64.whl
	$(WINDOWS_PYTHON) -m deformkit doctor
	$(WINDOWS_PYTHON) -m pytest $(WHEEL_TESTS) $(ARGS)

build/actionlint/bin/actionlint:
	$(call conda_create,build/actionlint) actionlint shellcheck

.PHONY: check-workflow
check-workflow: build/actionlint/bin/actionlint ## Run actionlint on the release workflow
	PATH=$(abspath $(<D)):$$PATH actionlint

.PHONY: dist-check
dist-check: sdist build/wheel-tests/cpu-oldest/.created ## Install from source with uv, pip and conda
	UV_SYSTEM_CERTS=1 SKBUILD_CMAKE_DEFINE=DEFORMKIT_WERROR=$(WERROR) \
	  $(BIN)/python -m pytest tests/packaging/test_source_installs.py $(ARGS)
