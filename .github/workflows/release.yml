# A tag such as v0.1.0 builds the wheels, tests each on its own platform, and only then publishes.
# Started by hand, it stops before publishing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for eight builds of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo apt-get update && sudo apt-get install --yes llvm
      - run: make wheels
      - run: make check-wheels
      - name: Check that the tag is the version
        if: github.event_name == 'push'
        run: test -f "dist/deformkit-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/deformkit-*
      - uses: actions/upload-artifact@v4
        with:
          name: onnx
          path: dist/onnx/*.whl

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        # The oldest, the first with the stable ABI, and the newest.
        torch: ["torch==2.1.* numpy==1.*", "torch==2.10.*", "torch"]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: set -f && python -m pip install --no-cache-dir ${{ matrix.torch }} torchvision numpy pytest
      - run: python -m pip install --no-index --find-links dist --only-binary deformkit deformkit
      - run: python -m deformkit doctor
      - run: python -m pytest @tests/packaging/wheel_tests.txt

  test-onnx:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v5
        with:
          name: onnx
          path: dist
      - run: python -m pip install --no-index --no-deps --find-links dist deformkit-onnx
      - run: python -m pip install deformkit-onnx pytest
      - run: python -m pytest packages/onnx/tests --ignore packages/onnx/tests/test_exports.py

  publish:
    needs: [test, test-onnx]
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write  # PyPI's trusted publishing, which needs no stored secret.
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
