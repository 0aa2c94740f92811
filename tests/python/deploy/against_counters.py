"""fvcore, thop and ptflops count our layers once patched. `make test-deploy` runs this file."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import deformkit
from conv_cases import layer_input, packed_layer
from deformkit.compat import basicsr, dcn_v2, mmcv
from deploy_cases import KINDS, make_case
from support import run_python

pytestmark = pytest.mark.usefixtures("public_jit")


def by_fvcore(model, *inputs):
    from fvcore.nn import FlopCountAnalysis

    return FlopCountAnalysis(model, inputs).total()


def by_thop(model, *inputs):
    import thop

    return thop.profile(model, inputs)[0]


class Unpacking(nn.Module):
    """ptflops passes one argument."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(*inputs)


def by_ptflops(model, *inputs, backend="pytorch"):
    import ptflops

    options = {"as_strings": False, "backend": backend, "input_constructor": lambda _: [*inputs]}
    count, _ = ptflops.get_model_complexity_info(Unpacking(model), (1,), **options)
    # It gives the mean over the batch, for which it takes the length of that argument.
    return count * len(inputs) if backend == "pytorch" else count


def by_ptflops_aten(model, *inputs):
    return by_ptflops(model, *inputs, backend="aten")


every_tool = pytest.mark.parametrize("count", [by_fvcore, by_thop, by_ptflops, by_ptflops_aten])


def by_pytorch(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() // 2


@every_tool
def test_a_layer_counts_while_the_patch_lasts(count):
    inputs = torch.randn(1, 64, 64, 64), torch.zeros(1, 18, 64, 64)
    assert count(deformkit.DeformConv2d(64, 64, 3, padding=1), *inputs) == 0
    with deformkit.patch():
        assert count(deformkit.DeformConv2d(64, 64, 3, padding=1), *inputs) == 150_994_944
    assert count(deformkit.DeformConv2d(64, 64, 3, padding=1), *inputs) == 0


PACKED = {
    "1d": lambda: packed_layer(1),
    "2d": lambda: packed_layer(2, modulated=False),
    "3d": lambda: packed_layer(3),
    "mmcv": lambda: mmcv.ModulatedDeformConv2dPack(4, 6, 3, groups=2),
    "basicsr": lambda: basicsr.DeformConvPack(4, 6, 3),
    "dcn_v2": lambda: dcn_v2.DCN(4, 6, 3, 1, 1),
}


class Twice(Unpacking):
    def forward(self, input):
        return self.model(input), self.model(input)


@every_tool
@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("wrap", [lambda layer: layer, Twice], ids=["alone", "twice"])
def test_a_predictor_counts_once_for_each_call(count, name, wrap):
    layer, input = PACKED[name](), layer_input({"1d": 1, "3d": 3}.get(name, 2), batch=1)
    # The tools disagree on whether the bias of an ordinary convolution counts.
    for child in layer.children():
        child.bias = None
    model = wrap(layer)
    expected = by_pytorch(model, input)
    with deformkit.patch():
        assert count(model, input) == expected > 0


@pytest.mark.parametrize("count", [by_fvcore, by_ptflops_aten])
@pytest.mark.parametrize("kind", KINDS)
def test_tools_that_see_operators_count_every_function(count, kind):
    case = make_case(kind)
    with deformkit.patch():
        assert count(case.model, *case.inputs) == by_pytorch(case.model, *case.inputs) > 0


def test_thop_counts_parameters_and_may_be_imported_later():
    code = """
        import torch, deformkit

        deformkit.patch()
        import thop

        model = torch.nn.Sequential(deformkit.PackedDeformConv2d(2, 4, 3))
        print(*thop.profile(model, (torch.randn(1, 2, 3, 3),), verbose=False))
    """
    assert run_python(code).split() == [f"{(4 + 27) * 18}.0", f"{(4 + 27) * 19}.0"]
