# The targets of the distribution deformkit-onnx. The main Makefile includes this.

ONNX := packages/onnx

test: test-onnx
# The manual's examples import it.
test-python: install-onnx
lint: lint-onnx
wheels: $(PLATFORMS:%=onnx-wheel-%)
check-all: test-onnx-large test-onnx-exporters test-onnx-installs check-onnx-abi

.PHONY: install-onnx
install-onnx: $(call packages,onnx) ## Build deformkit-onnx into the virtual environment
	@echo "Building deformkit-onnx"
	@$(PIP_INSTALL) --no-build-isolation --no-deps -Cbuild-dir=$(CURDIR)/build/onnx \
	  -Ccmake.define.DEFORMKIT_WERROR=$(WERROR) --editable $(ONNX)

# One file of its tests exports models with deformkit.
.PHONY: test-onnx test-onnx-large
test-onnx: install-onnx install-for-tests ## Run the tests of deformkit-onnx
	$(PYTEST) $(ONNX)/tests $(ARGS)
test-onnx-large: install-onnx install-for-tests
	$(BIN)/python -m pytest $(ONNX)/tests -m large $(ARGS)

.PHONY: test-onnx-exporters
test-onnx-exporters: $(call packages,onnx) $(MMCV_ENV)/.created ## Rewrite what other libraries export
	rm -rf build/onnx-exporters
	$(PIP_INSTALL) --no-build-isolation --no-deps --target build/onnx-exporters \
	  -Cbuild-dir=$(CURDIR)/build/onnx -Ccmake.define.DEFORMKIT_WERROR=$(WERROR) $(ONNX)
	$(PIP_INSTALL) --no-deps --target build/onnx-exporters \
	  deform-conv2d-onnx-exporter onnxconverter-common onnxslim colorama
	PYTHONPATH=build/onnx-exporters $(MMCV_ENV)/bin/python -m pytest \
	  $(ONNX)/tests/against_mmcv.py $(ONNX)/tests/against_gather_exporter.py $(ARGS)

# ruff, mypy and clang-format cover it with the rest of the tree.
.PHONY: lint-onnx
lint-onnx: $(call packages,cmake)
	cmake -S $(ONNX) -B build/onnx-lint --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(BIN)/python tools/clang_tidy.py build/onnx-lint $(ONNX)/src

onnx-wheel-manylinux_2_28_x86_64 onnx-wheel-manylinux_2_28_aarch64: $(MANYLINUX)/.created
.PHONY: $(PLATFORMS:%=onnx-wheel-%)
$(PLATFORMS:%=onnx-wheel-%): onnx-wheel-%: $(call packages,dist)
	rm -f dist/onnx/*-$*.whl
	$(UV) build --wheel --no-build-isolation --out-dir dist/onnx $(ONNX) \
	  -Cbuild-dir=$(CURDIR)/build/onnx-$* -Cwheel.tags=py3-none-$* \
	  -Ccmake.toolchain-file=$(CURDIR)/cmake/toolchains/$*.cmake \
	  -Ccmake.define.DEFORMKIT_WERROR=$(WERROR)

# $(call test_onnx_install,FOLDER,REQUIREMENT...) tests in a new environment, which has no PyTorch.
test_onnx_install = $(PYTHON) -m venv --clear $(1) && $(1)/bin/pip install --quiet pytest $(2) && \
  ! $(1)/bin/pip show --quiet torch && $(1)/bin/deformkit-onnx --version && \
  $(1)/bin/python -m pytest $(ONNX)/tests --ignore $(ONNX)/tests/test_exports.py $(ARGS)

.PHONY: test-onnx-installs
test-onnx-installs: onnx-wheel-manylinux_2_28_x86_64 ## Install deformkit-onnx from its wheel and from git
	$(call test_onnx_install,build/onnx-oldest,dist/onnx/*_x86_64.whl 'onnxruntime==1.25.*' 'onnx==1.21.*')
	$(call test_onnx_install,build/onnx-from-git,'git+file://$(CURDIR)#subdirectory=$(ONNX)' rembg)
	build/onnx-from-git/bin/python -m pytest $(ONNX)/tests/against_rembg.py $(ARGS)

build/onnxruntime-cpp/.created:
	$(call conda_create,$(@D)) onnxruntime-cpp
	@touch $@

.PHONY: check-onnx-abi
check-onnx-abi: build/onnxruntime-cpp/.created install-onnx ## Check its library against ONNX Runtime's C++ package
	$(CXX) -std=c++20 -fsyntax-only -Wno-ignored-attributes -I $(ONNX)/src \
	  -isystem $(<D)/include/onnxruntime/core/session $(ONNX)/tests/abi_check.cpp
	ONNXRUNTIME_ROOT=$(abspath $(<D)) $(BIN)/python -m pytest $(ONNX)/tests/against_cpp_host.py
