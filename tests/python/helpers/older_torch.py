"""What an older PyTorch lacks. The manual's table decides which tests are skipped on it."""

import inspect
import re

import pytest
import torch

from deformkit._torch_version import DYNAMO_ONNX, OPSET_20, VERSION
from support import ROOT

_MANUAL = (ROOT / "docs/install.md").read_text(encoding="utf-8").replace("`", "")
FIRST_RELEASES = {
    feature: (2, int(minor))
    for feature, minor in re.findall(r"^\| ([^|]+) \| 2\.(\d+) \|", _MANUAL, re.MULTILINE)
}


def lacks(feature):
    return FIRST_RELEASES[feature] > VERSION


def skip_without(feature):
    if lacks(feature):
        pytest.skip(f"{feature} needs PyTorch 2.{FIRST_RELEASES[feature][1]}")


def call_cuda_kernel(op, *arguments, **options):
    """Whatever the tensors' device. `redispatch` would do it from 2.4 on."""
    return op._op_dk(torch._C.DispatchKey.CUDA, *arguments, **options)


def with_todays_defaults(export):
    """Gives `torch.onnx.export` the exporter and the opset of 2.9, as far as it has them."""
    has_keyword = "dynamo" in inspect.signature(export).parameters
    has_dynamo, opset = not lacks(DYNAMO_ONNX), min(20, torch.onnx._constants.ONNX_MAX_OPSET)

    def call(*arguments, dynamo=has_dynamo, opset_version=opset, **options):
        if opset_version > opset:
            skip_without(OPSET_20 if opset_version == 20 else DYNAMO_ONNX)
        options |= {"dynamo": dynamo} if has_keyword else {}
        return export(*arguments, opset_version=opset_version, **options)

    return call
