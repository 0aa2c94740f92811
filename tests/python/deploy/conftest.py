import os
import sys

import pytest
import torch

from support import jit

# Otherwise ONNX Runtime and OpenVINO report to their makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)


@pytest.fixture
def public_jit(monkeypatch):
    """OpenVINO and fvcore call TorchScript by public names, which newer PyTorch releases lack."""
    for name, function in {**vars(jit), "freeze": torch.jit._freeze.freeze}.items():
        monkeypatch.setattr(torch.jit, name, function, raising=False)
