"""Bad arguments to aggregation and attention: the kernels and the shape rule say the same."""

import math

import pytest
import torch

import deformkit
from deformkit._gather.portable import portable_attention
from deformkit._runtime.operator import OPERATORS
from gather_cases import AGGREGATE, ATTENTION, aggregate_call, attention_call


def tensor(place, change):
    def spoil(call):
        call.tensors[place] = change(call.tensors[place])

    return spoil


def option(**changes):
    return lambda call: call.options.update(changes)


def shapes(*values, **keywords):
    return option(spatial_shapes=torch.tensor(values, **keywords))


SPOILED = {
    AGGREGATE: [
        (tensor(0, lambda t: t[0]), "input must have 4 dimensions .* unsqueeze"),
        (tensor(0, lambda t: t.movedim(3, 1)), "divisor of the input's 7 channels.* come last"),
        (tensor(0, lambda t: t[:, :0]), "only the batch may be empty"),
        (tensor(0, torch.Tensor.long), "input must be float32.* but is int64"),
        (tensor(1, torch.Tensor.double), "offset is float64 but input is float32"),
        (tensor(1, lambda t: t[:1]), "offset has batch size 1 but input has 2"),
        (tensor(1, lambda t: t.movedim(3, 1)), r"offset is 24x5 .* permute\(0, 2, 3, 1\)"),
        (tensor(2, lambda t: t[:, 1:]), "mask is 4x4 but the output is 5x4 .* padding and stride"),
        (tensor(2, lambda t: t.unflatten(3, (3, 4))), "mask has 3x4 channels but needs 2x6"),
        (tensor(2, lambda t: t[:, 1:].double()), "mask is 4x4 but the output is 5x4"),
        (tensor(2, lambda t: t[:, 1:].bool()), "mask is 4x4 but the output is 5x4"),
        (tensor(2, torch.Tensor.bool), "mask must be float32.* but is bool"),
        (option(remove_center=True), "offset has 24 channels but needs 20: 2 for each of 5 taps"),
        (option(groups=0), "groups is 0"),
        (option(kernel_size=(0, 3)), "kernel_size must give from 1"),
        (option(kernel_size=(2**40, 2**40)), "kernel_size must give from 1"),
        (option(kernel_size=(1, 1), remove_center=True), "leaves no tap"),
        (option(kernel_size=(9, 2)), "kernel is larger than the padded input"),
        (option(stride=(0, 1)), "stride must be at least 1"),
        (option(padding=(-1, 0)), "padding must be at least 0"),
        (option(dilation=(2**62, 1)), "dilation is .* too large"),
        (option(offset_scale=math.nan), "offset_scale must be finite.* nan"),
        (option(offset_scale=-1e300), r"offset_scale must be finite.* -1e\+300"),
    ],
    ATTENTION: [
        (tensor(0, lambda t: t.flatten(2)), r"value must have 4 dimensions \(batch, pixels, heads"),
        (tensor(0, lambda t: t[:, 1:]), "spatial_shapes covers 30 pixels but value has 29"),
        (tensor(1, lambda t: t[:1]), "sampling_locations has batch size 1"),
        (tensor(1, lambda t: t[:, :, :1]), "with the 2 heads of value"),
        (tensor(1, lambda t: t[..., :1]), r"must be \(batch, queries, heads, levels, points, 2\)"),
        (tensor(1, lambda t: t[..., :0, :]), "at least one level and point"),
        (tensor(2, lambda t: t.flatten(3)), "attention_weights must have 5 dimensions.* unfold"),
        (tensor(1, lambda t: t.flatten(3, 4)), "sampling_locations must have 6 .* unfold it"),
        (tensor(1, lambda t: t[0]), "sampling_locations must have 6 .* unsqueeze"),
        (tensor(2, lambda t: t.mT), "one value for each location"),
        (tensor(2, lambda t: t.mT.double()), "one value for each location"),
        (tensor(1, torch.Tensor.long), "sampling_locations must be float32.* but is int64"),
        (tensor(2, torch.Tensor.double), "attention_weights is float64 but value is float32"),
        (option(spatial_shapes=[(5, 6)]), "has 2 values but sampling_locations has 2 levels"),
        (option(spatial_shapes=[(-4, -6), (3, 2)]), "level 0 -4x-6"),
        (option(spatial_shapes=[(2**32, 2**32), (5, 6)]), r"more than 2\^48 pixels"),
        (shapes((5, 6), (0, 2)), "level 1 0x2"),
        (shapes((400, 600), (3, 2)), "not of the image"),
        (shapes(4, 6, 3, 2), r"must have shape \(levels, 2\)"),
        (shapes((4, 6), (3, 2), dtype=torch.float32), "must be int64 or int32 but is float32"),
    ],
}


@pytest.mark.parametrize(
    ("name", "spoil", "pattern"),
    [pytest.param(name, *row, id=row[1]) for name, rows in SPOILED.items() for row in rows],
)
def test_the_error_names_the_cause(device, name, spoil, pattern, monkeypatch):
    call = (aggregate_call if name == AGGREGATE else attention_call)(device)
    spoil(call)
    with pytest.raises(ValueError, match=f"^{name}: .*{pattern}") as from_the_kernel:
        call.function(*call.tensors)
    with pytest.raises(ValueError) as from_the_rule:
        OPERATORS[name].check(*call.tensors, *call.op_options)
    assert str(from_the_kernel.value) == str(from_the_rule.value)
    monkeypatch.setattr(deformkit, "__path__", [])  # No library is left to explain the fault.
    names = "|".join([*OPERATORS[name].tensor_names, *call.options])
    with pytest.raises(deformkit.ArgumentError, match=f"^{name}: .*({names})"):
        OPERATORS[name].check(*call.tensors, *call.op_options)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"groups": 2.0}, "groups must be an integer"),
        ({"offset_scale": torch.ones(())}, "offset_scale must be a number"),
        ({"kernel_size": (3, 2, 1)}, "kernel_size must have 2 values"),
        ({"spatial_shapes": (4, 6)}, "a list of .height, width. pairs"),
        ({"spatial_shapes": [(4.0, 6), (3, 2)]}, "pairs of integers"),
    ],
)
def test_options_of_the_wrong_type(changes, pattern):
    call = attention_call() if "spatial_shapes" in changes else aggregate_call()
    call.options |= changes
    with pytest.raises(ValueError, match=pattern):
        call.function(*call.tensors)


def test_the_backward_operator_checks_its_gradient(device):
    call = attention_call(device)
    arguments = (*call.tensors, *call.op_options)
    with pytest.raises(RuntimeError, match="grad_output has shape"):
        call.backward_op(call.grad_output[:, 1:], *arguments, [True] * 3)
    with pytest.raises(RuntimeError, match="output_mask must have 3 values"):
        call.backward_op(call.grad_output, *arguments, [True])


def test_shapes_in_every_form(backend, device):
    call = attention_call(device)
    expected, pairs = call.reference(), torch.tensor(call.options["spatial_shapes"])
    strided = pairs.to(device).T.contiguous().T
    for form in (pairs, pairs.to(device).int(), strided, pairs.numpy(), list(pairs)):
        call.options["spatial_shapes"] = form
        call.check(expected=expected)


@pytest.mark.parametrize("wrong", [[[4, 6], [3, 3]], [[-4, -6], [3, 2]], [[2**32, 2**32], [5, 6]]])
def test_wrong_shapes_under_torch_func(device, wrong):
    call = attention_call(device)
    value, locations, weights = call.tensors
    right = torch.tensor(call.options["spatial_shapes"])

    def attend(value, levels):
        return deformkit.multi_scale_deform_attn(value, levels, locations, weights)

    def by_vjp(levels):
        return torch.func.vjp(lambda value: attend(value, levels + 0), value)[0]

    def by_jvp(levels):
        return torch.func.jvp(lambda value: attend(value, levels + 0), (value,), (value,))[0]

    for transform in (by_vjp, by_jvp):
        call.check({"output": transform(right)})
        with pytest.raises(RuntimeError, match=f"{ATTENTION}: spatial_shapes (covers|makes)"):
            transform(torch.tensor(wrong))
        with pytest.raises(RuntimeError, match=f"{ATTENTION}: spatial_shapes (covers|makes)"):
            torch.vmap(transform, in_dims=2)(torch.stack([right, torch.tensor(wrong)], 2))
        if device.type == "cuda":
            # The host cannot read these without waiting for the GPU.
            assert transform(torch.tensor(wrong, device=device)).isnan().all()
    if device.type == "cuda":
        assert attend(value, torch.tensor(wrong, device=device)).isnan().all()


def test_the_portable_path_gives_nan_for_wrong_shapes_that_nobody_could_read():
    wrong = torch.tensor([[4, 6], [3, 3]])
    assert portable_attention(*attention_call().tensors, wrong, [], True).isnan().all()
