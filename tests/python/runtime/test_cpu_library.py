"""The CPU library without the Python package, and the package without the library."""

import shutil
from pathlib import Path

import pytest
import torch

import deformkit
from deformkit._runtime.operator import OPERATORS
from deformkit._runtime.schemas import SCHEMAS
from deformkit._runtime.self_check import exact_noise
from deformkit._torch_version import HAS_STABLE_ABI
from support import jit, run_python

LIBRARY = next(path for folder in deformkit.__path__ for path in Path(folder).glob("*_cpu.so"))


@pytest.mark.needs("linking a LibTorch program")
def test_loading_it_is_all_that_a_libtorch_program_needs(tmp_path):
    calls = []
    for name, operator in OPERATORS.items():
        arguments = next(iter(operator.examples(exact_noise(0))))
        output = operator.forward_op(*arguments)
        backward = (output, *arguments, [True] * len(operator.tensor_names))
        calls += [(name, arguments, output)]
        calls += [(f"{name}_backward", backward, operator.backward_op(*backward))]
    layer, image = deformkit.PackedDeformConv2d(2, 3, 3, padding=1), torch.randn(1, 2, 5, 6)
    torch.nn.init.normal_(layer.predictor.weight)
    jit.save(jit.trace(layer, image), tmp_path / "traced.pt")
    torch.save((calls, image, layer(image).detach()), tmp_path / "calls.pt")
    code = """
        import sys
        import pytest, torch
        from support import jit

        torch.ops.load_library(sys.argv[1])
        calls, image, output = torch.load(sys.argv[2] + "/calls.pt")
        torch.testing.assert_close(jit.load(sys.argv[2] + "/traced.pt")(image), output)
        for name, arguments, expected in calls:
            op = getattr(torch.ops.deformkit, name)
            torch.testing.assert_close(op(*arguments), expected)
            with pytest.raises(RuntimeError, match=f"^{name.removesuffix('_backward')}: .* int32"):
                op(arguments[0].int(), *arguments[1:])
        assert "deformkit" not in sys.modules
    """
    run_python(code, LIBRARY, tmp_path)


@pytest.mark.parametrize("refused", ["libdeformkit_cpu", "libdeformkit"])
def test_without_it_the_same_operators_run_through_the_c_api_or_on_the_portable_path(refused):
    code = """
        import contextlib, sys, warnings
        import pytest, torch

        def refuse(path, load=torch.ops.load_library):
            if sys.argv[1] in path:
                raise OSError("a planted failure")
            load(path)

        torch.ops.load_library = refuse
        import deformkit

        for name in sys.argv[2:]:
            op = getattr(torch.ops.deformkit, name).default
            print(op._schema, op.tags)
        input = torch.tensor([[[4.0, 8.0]]], requires_grad=True)
        offset, weight = torch.full((1, 1, 1), 0.25), torch.full((1, 1, 1), 2.0)
        warnings.simplefilter("error", deformkit.FallbackWarning)
        warns = pytest.warns(deformkit.FallbackWarning, match="a planted failure")
        with warns if sys.argv[1] == "libdeformkit" else contextlib.nullcontext():
            output = deformkit.deform_conv1d(input, offset, weight, stride=2)
        output.backward()
        assert (output.item(), input.grad.tolist()) == (10, [[[1.5, 0.5]]])
    """
    ops = [getattr(torch.ops.deformkit, name).default for name in SCHEMAS]
    printed = run_python(code, refused, *SCHEMAS)
    assert printed.splitlines() == [f"{op._schema} {op.tags}" for op in ops]


def test_a_second_copy_says_so_and_leaves_the_firsts_kernels(tmp_path):
    for folder in deformkit.__path__:
        shutil.copytree(folder, tmp_path / "deformkit", dirs_exist_ok=True)
    code = """
        import importlib.machinery, os, sys
        import pytest, torch
        import deformkit as first
        from conv_cases import make_call

        def kernels():
            names = [name for name in torch._C._dispatch_get_all_op_names() if "deformkit" in name]
            return {name: torch._C._dispatch_dump(name) for name in names}

        before = kernels()
        os.dup2(1, 2)
        for name in [name for name in sys.modules if name.split(".")[0] == "deformkit"]:
            del sys.modules[name]
        sys.meta_path.insert(0, importlib.machinery.PathFinder)  # Before an editable install's.
        sys.path.insert(0, sys.argv[1])
        with pytest.warns(UserWarning, match="Another copy of deformkit"):
            import deformkit as second
        assert second.__file__.startswith(sys.argv[1])
        assert kernels() == before
        call = make_call()
        call.check()
        call.check({"output": second.deform_conv2d(**call.tensors, padding=1)})
        with pytest.raises(second.ArgumentError, match="offset is 6x7"):
            second.deform_conv2d(**call.tensors)
    """
    assert ("another copy of it" in run_python(code, tmp_path)) == HAS_STABLE_ABI


@pytest.mark.parametrize("name", SCHEMAS)
def test_torch_compile_takes_its_operators_for_compliant(name):
    tags = getattr(torch.ops.deformkit, name).default.tags
    assert [tag.name for tag in tags] == [t for t in dir(torch.Tag) if t == "pt2_compliant_tag"]
