"""Small projects that call their extensions under the names and in the ways that real ones do."""

import ctypes
import importlib
import sys
import textwrap

import torch

LEVELS, STARTS = torch.tensor([[3, 5], [2, 4]]), torch.tensor([0, 15])


class Tree:
    """A folder on sys.path. `forget` takes back every import from it."""

    def __init__(self, root):
        self.root, self._packages = root, set()

    def add(self, name, *sources):
        *packages, module = name.split(".")
        folder = self.root
        for package in packages:
            folder /= package
            folder.mkdir(exist_ok=True)
            (folder / "__init__.py").touch()
        (folder / f"{module}.py").write_text("\n".join(map(textwrap.dedent, sources)))
        self._packages.add(name.split(".")[0])
        importlib.invalidate_caches()

    def load(self, name, *sources):
        self.add(name, *sources)
        return importlib.import_module(name)

    def add_compiled(self, name, **functions):
        """An extension that has loaded. Its functions are built-in ones, as pybind11's are."""
        module = sys.modules[name] = type(sys)(name)
        vars(module).update({key: _built_in(function) for key, function in functions.items()})
        self._packages.add(name.split(".")[0])
        return module

    def forget(self):
        for name in list(sys.modules):
            if name.split(".")[0] in self._packages:
                del sys.modules[name]


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


# PyObject_Call has the signature of a method with arguments and keywords, and calls its `self`.
_CALL = _MethodDef(b"kernel", ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p), 3)


def _built_in(function):
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(_CALL), function, None
    )


def attention(value, shapes, locations, weights, points=None, pick=None, padding=0):
    """The definition, in grid_sample. `pick` maps a level's locations to whole pixels instead."""
    shapes = shapes.tolist() if torch.is_tensor(shapes) else shapes
    if points is None:
        locations = locations.reshape(*locations.shape[:3], -1, 2)
        points = [locations.shape[3] // len(shapes)] * len(shapes)
    maps = value.split([height * width for height, width in shapes], 1)
    samples = []
    for image, (height, width), at in zip(maps, shapes, locations.split(points, 3), strict=True):
        image = image.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, (height, width))
        at = at.transpose(1, 2).flatten(0, 1)
        if pick is None:
            samples.append(torch.grid_sampler(image, 2 * at - 1, 0, padding, False))
        else:
            x, y = pick((at * torch.tensor([width, height]) + 0.5).long(), height, width)
            samples.append(image[torch.arange(len(image))[:, None, None], :, y, x].movedim(3, 1))
    samples = torch.cat(samples, 3).unflatten(0, (len(value), -1))
    return torch.einsum("nmdqp,nqmp->nqmd", samples, weights.flatten(3)).flatten(2)


def attention_kernels(edit=lambda *tensors: tensors, edit_gradients=lambda *tensors: tensors):
    """Deformable DETR's. An edit maps value, locations and weights, or their gradients."""

    def forward(value, shapes, starts, locations, weights, step):
        value, locations, weights = edit(value, locations, weights)
        # The kernels give no gradient to a sample at exactly -1.
        is_inside = (locations * shapes.flip(1)[:, None] > -0.5).all(5)
        return attention(value, shapes, locations, weights * is_inside)

    def backward(value, shapes, starts, locations, weights, grad_output, step):
        def function(value, *rest):
            return forward(value, shapes, starts, *rest, step)

        tensors = (value, locations, weights)
        return edit_gradients(*torch.autograd.functional.vjp(function, tensors, grad_output)[1])

    return {"ms_deform_attn_forward": forward, "ms_deform_attn_backward": backward}


def attention_inputs(*points, dtype=torch.float64):
    shapes = [(2, 23, 3, 4), (2, 5, 3, *points, 2), (2, 5, 3, *points)]
    return [(1.4 * torch.rand(shape) - 0.2).to(dtype) for shape in shapes]


def plain_function(name, value="value", edit="pass"):
    return f"""
        import callers

        def {name}(value, shapes, locations, weights):
            {edit}
            return callers.attention({value}, shapes, locations, weights)
    """


def points_per_level(value="value", last_column="height - 1"):
    """With a layer that binds the function as it is built."""
    return f"""
        import functools, torch, callers

        def pick(pixels, height, width):
            return pixels[..., 0].clamp(0, {last_column}), pixels[..., 1].clamp(0, height - 1)

        def deformable_attention_core_func_v2(
            value, shapes, locations, weights, points, method="default"
        ):
            return callers.attention(
                {value}, shapes, locations, weights, points, pick if method == "discrete" else None
            )

        class Layer(torch.nn.Module):
            def __init__(self, method):
                super().__init__()
                self.core = functools.partial(deformable_attention_core_func_v2, method=method)

            def forward(self, value, locations, weights):
                return self.core(value, callers.LEVELS.tolist(), locations, weights, [2, 5])
    """


def attention_function(extension, name="MSDeformAttnFunction", levels="shapes, starts"):
    return f"""
        import torch

        class {name}(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value, {levels}, locations, weights, step):
                ctx.save_for_backward(value, {levels}, locations, weights)
                return {extension}.ms_deform_attn_forward(value, {levels}, locations, weights, step)

            @staticmethod
            def backward(ctx, grad):
                first, *rest = {extension}.ms_deform_attn_backward(*ctx.saved_tensors, grad, 64)
                return first, *[None] * (len(ctx.saved_tensors) - 3), *rest, None

        attend = {name}.apply
    """


def convolutions(plain, modulated, extension="_C", is_gpu_only=True):
    """Autograd functions around the kernels of the first mmdetection, and layers around those."""
    return f"""
        import torch

        def start(ctx, tensors, weight, stride, padding, dilation, *groups):
            if {is_gpu_only} and not weight.is_cuda:
                raise NotImplementedError("GPU only")
            ctx.save_for_backward(*tensors)
            ctx.options = (stride, stride, padding, padding, dilation, dilation, *groups)
            wide = tensors[0].float(), weight.float()  # An old conv2d has no float16.
            dense = torch.conv2d(*wide, None, stride, padding, dilation, groups[0])
            return torch.empty_like(dense, dtype=weight.dtype), weight.new_empty(0)

        class {plain}(torch.autograd.Function):
            @staticmethod
            def forward(
                ctx, x, offset, weight, stride=1, padding=0, dilation=1, groups=1,
                deformable_groups=1,
            ):
                options = (stride, padding, dilation, groups, deformable_groups)
                y, spare = start(ctx, (x, offset, weight), weight, *options)
                ctx.options = (weight.size(3), weight.size(2), *ctx.options)
                {extension}.deform_conv_forward(x, weight, offset, y, spare, spare, *ctx.options, 1)
                return y

            @staticmethod
            def backward(ctx, dy):
                x, offset, weight = ctx.saved_tensors
                dx, doffset, dweight = map(torch.zeros_like, ctx.saved_tensors)
                {extension}.deform_conv_backward_input(
                    x, offset, dy, dx, doffset, weight, None, *ctx.options, 1
                )
                {extension}.deform_conv_backward_parameters(
                    x, offset, dy, dweight, None, None, *ctx.options, 1, 1
                )
                return dx, doffset, dweight, *[None] * 5

        class {modulated}(torch.autograd.Function):
            @staticmethod
            def forward(
                ctx, x, offset, mask, weight, bias=None, stride=1, padding=0, dilation=1,
                groups=1, deformable_groups=1,
            ):
                options = (stride, padding, dilation, groups, deformable_groups)
                y, spare = start(ctx, (x, weight, bias, offset, mask), weight, *options)
                ctx.options = (*weight.shape[2:], *ctx.options, True)
                {extension}.modulated_deform_conv_forward(
                    x, weight, bias, spare, offset, mask, y, spare, *ctx.options
                )
                return y

            @staticmethod
            def backward(ctx, dy):
                x, weight, bias, offset, mask = ctx.saved_tensors
                dx, dweight, dbias, doffset, dmask = found = [0 * t for t in ctx.saved_tensors]
                {extension}.modulated_deform_conv_backward(
                    x, weight, bias, None, offset, mask, None, *found, dy, *ctx.options
                )
                return dx, doffset, dmask, dweight, dbias, *[None] * 5

        deform_conv, modulated_deform_conv = {plain}.apply, {modulated}.apply

        class DeformConv(torch.nn.Module):
            def forward(self, input, offset, weight):
                return deform_conv(input, offset, weight, 1, 1)

        class ModulatedDeformConv(torch.nn.Module):
            def forward(self, input, offset, mask, weight, bias):
                return modulated_deform_conv(input, offset, mask, weight, bias, 1, 1)
    """


def dummies_without(package, *names):
    return f"""
        def create_dummy_class():
            class Dummy:
                pass

            return Dummy

        try:
            from {package} import _C
        except ImportError:
            {", ".join(names)} = [create_dummy_class() for _ in range({len(names)})]
    """
