"""tools/check_internals.py notices each way of naming PyTorch's internals."""

import runpy

import pytest

from support import ROOT

main = runpy.run_path(str(ROOT / "tools/check_internals.py"))["main"]


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("import torch\ntorch._C._is_tracing()", True),
        ("import torch\ntorch.jit.is_scripting()", True),
        ("import torch\ntorch.ops.deformkit.deform_conv2d.default._schema", True),
        ("import torch._dynamo", True),
        ("from torch.onnx import symbolic_helper", True),
        ("from torch.autograd import forward_ad as ad\nad._current_level", True),
        ("def hooks(module): return module._forward_hooks", True),
        ("import torch\ntorch.ops.deformkit._cpu_isa(), torch.__version__", False),
        ("class Layer: _rank = 2\ndef rank(layer): return layer._rank", False),
    ],
)
def test_only_one_file_may_name_them(tmp_path, code, is_refused):
    (tmp_path / "_runtime").mkdir()
    (tmp_path / "_runtime/internals.py").write_text(code)
    assert not main(tmp_path)
    (tmp_path / "other.py").write_text(code)
    assert main(tmp_path) == is_refused
