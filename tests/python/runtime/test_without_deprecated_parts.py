"""PyTorch is dropping TorchScript and the older ONNX exporter. Only they may be lost."""

from support import run_python

CALLS = """
import deformkit
import conv_cases, gather_cases
from deformkit.compat import dcnv3, mmcv

for rank in conv_cases.RANKS:
    conv_cases.small_call(rank).check()
for variant in gather_cases.VARIANTS:
    gather_cases.make_call(variant).check()
image = torch.randn(1, 4, 4, 4, requires_grad=True)
model = deformkit.convert(torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3, padding=1)))
assert len(deformkit.offset_report(model, image)) == 1
for layer in (model, mmcv.ModulatedDeformConv2dPack(4, 4, 3), dcnv3.DCNv3(4, group=1)):
    (slope,) = torch.autograd.grad(layer(image).square().sum(), image, create_graph=True)
    slope.square().sum().backward()
"""

# PyTorch's own modules still use these names, so they are hidden only from deformkit's.
HIDE = """
import builtins, sys, types
import torch, torch.onnx, support


def is_ours(frame):
    return frame.f_globals.get("__name__", "").split(".")[0] == "deformkit"


def hide(module, names):
    class Hiding(type(module)):
        def __getattribute__(self, name):
            if name in names and is_ours(sys._getframe(1)):
                raise AttributeError(name)
            return super().__getattribute__(name)

    if fallback := vars(module).get("__getattr__"):
        module.__getattr__ = lambda name: getattr(None, name) if name in names else fallback(name)
    module.__class__ = Hiding


def guarded_import(name, globals=None, locals=None, fromlist=(), level=0, real=__import__):
    paths = [name, *(f"{name}.{item}" for item in fromlist or ())]
    gone = ("torch.jit", "torch._jit_internal", "torch.onnx.symbolic", "torch.onnx.utils")
    if is_ours(sys._getframe(1)) and any(path.startswith(gone) for path in paths):
        raise ModuleNotFoundError(name)
    return real(name, globals, locals, fromlist, level)


builtins.__import__ = guarded_import
hide(torch, {"jit", "_jit_internal"})
hide(torch._C, {"_is_tracing"})
hide(torch.onnx, {"symbolic_helper", "utils"})
hide(torch.onnx, {"register_custom_op_symbolic", "unregister_custom_op_symbolic"})
"""


def test_import_and_eager_calls_need_neither():
    confirm = """
from deformkit._runtime import internals
assert internals.is_scripting is not torch.jit.is_scripting
assert internals.is_tracer_on is not torch._C._is_tracing

import torchvision
with deformkit.patch_torchvision(), support.OperatorLog() as log:
    torchvision.ops.deform_conv2d(image, torch.zeros(1, 2, 4, 4), torch.ones(4, 4, 1, 1))
assert "deformkit::deform_conv2d" in log.names
"""
    run_python(HIDE + CALLS + confirm)
