"""Small projects that call their extensions under the names and in the ways that real ones do."""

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

    def forget(self):
        for name in list(sys.modules):
            if name.split(".")[0] in self._packages:
                del sys.modules[name]


def attention(value, shapes, locations, weights, points=None, pick=None):
    """The definition, in grid_sample. `pick` maps a level's locations to whole pixels instead."""
    shapes = torch.as_tensor(shapes).tolist()
    if points is None:
        locations = locations.reshape(*locations.shape[:3], -1, 2)
        points = [locations.shape[3] // len(shapes)] * len(shapes)
    maps = value.split([height * width for height, width in shapes], 1)
    samples = []
    for image, (height, width), at in zip(maps, shapes, locations.split(points, 3), strict=True):
        image = image.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, (height, width))
        at = at.transpose(1, 2).flatten(0, 1)
        if pick is None:
            samples.append(torch.grid_sampler(image, 2 * at - 1, 0, 0, False))
        else:
            x, y = pick((at * torch.tensor([width, height]) + 0.5).long(), height, width)
            samples.append(image[torch.arange(len(image))[:, None, None], :, y, x].movedim(3, 1))
    samples = torch.cat(samples, 3).unflatten(0, (len(value), -1))
    return torch.einsum("nmdqp,nqmp->nqmd", samples, weights.flatten(3)).flatten(2)


def attention_inputs(*points, dtype=torch.float64):
    shapes = [(2, 23, 3, 4), (2, 5, 3, *points, 2), (2, 5, 3, *points)]
    return [(1.4 * torch.rand(shape) - 0.2).to(dtype) for shape in shapes]


def plain_function(name, value="value"):
    return f"""
        import callers

        def {name}(value, value_spatial_shapes, sampling_locations, attention_weights):
            return callers.attention(
                {value}, value_spatial_shapes, sampling_locations, attention_weights
            )
    """


def points_per_level(value="value", last_column="height - 1"):
    """With a layer that binds the function as it is built."""
    return f"""
        import functools, torch, callers

        def pick(pixels, height, width):
            return pixels[..., 0].clamp(0, {last_column}), pixels[..., 1].clamp(0, height - 1)

        def deformable_attention_core_func_v2(
            value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list,
            method="default",
        ):
            return callers.attention(
                {value}, value_spatial_shapes, sampling_locations, attention_weights,
                num_points_list, pick if method == "discrete" else None,
            )

        class Layer(torch.nn.Module):
            def __init__(self, method):
                super().__init__()
                self.core = functools.partial(deformable_attention_core_func_v2, method=method)

            def forward(self, value, locations, weights):
                return self.core(value, callers.LEVELS.tolist(), locations, weights, [2, 5])
    """


def attention_function(extension, name="MSDeformAttnFunction"):
    return f"""
        import torch

        class {name}(torch.autograd.Function):
            @staticmethod
            def forward(
                ctx, value, value_spatial_shapes, value_level_start_index, sampling_locations,
                attention_weights, im2col_step,
            ):
                levels = (value_spatial_shapes, value_level_start_index)
                tensors = (value, *levels, sampling_locations, attention_weights)
                ctx.save_for_backward(*tensors)
                return {extension}.ms_deform_attn_forward(*tensors, im2col_step)

            @staticmethod
            def backward(ctx, grad):
                first, *rest = {extension}.ms_deform_attn_backward(*ctx.saved_tensors, grad, 64)
                return first, None, None, *rest, None

        attend = {name}.apply
    """


def gpu_only_convolutions(plain, modulated):
    return f"""
        import torch

        class {plain}(torch.autograd.Function):
            @staticmethod
            def forward(
                ctx, input, offset, weight, stride=1, padding=0, dilation=1, groups=1,
                deformable_groups=1, im2col_step=64,
            ):
                raise NotImplementedError("GPU only")

        class {modulated}(torch.autograd.Function):
            @staticmethod
            def forward(
                ctx, input, offset, mask, weight, bias=None, stride=1, padding=0, dilation=1,
                groups=1, deformable_groups=1,
            ):
                raise NotImplementedError("GPU only")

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
        class _DummyMetaClass(type):
            pass

        try:
            from {package} import _C
        except ImportError:
            globals().update({{name: _DummyMetaClass("Dummy", (), {{}}) for name in {names}}})
    """
