"""Bad input. One table holds the native checks and the Python shape rule to the same words."""

import math
import re

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import deformkit
from benchmarks.portable_path import force_portable
from conv_cases import FUNCTIONS, NAMES, RANKS, make_call, small_call
from deformkit._runtime.library import FallbackWarning, warn_fallback
from deformkit._runtime.operator import OPERATORS
from support import run_python

GOOD = {
    "input": (2, 4, 8, 8),
    "offset": (2, 18, 8, 8),
    "weight": (6, 4, 3, 3),
    "bias": (6,),
    "mask": (2, 9, 8, 8),
    "stride": [1, 1],
    "padding": [1, 1, 1, 1],
    "dilation": [1, 1],
}
GOOD_1D = {"input": (2, 4, 8), "offset": (2, 3, 8), "weight": (6, 4, 3), "mask": None}
GOOD_1D |= {"rank": 1, "stride": [1], "padding": [1, 1], "dilation": [1]}
GOOD_3D = {"input": (2, 4, 3, 4, 5), "offset": (2, 81, 3, 4, 5), "weight": (6, 4, 3, 3, 3)}
GOOD_3D |= {"rank": 3, "mask": None, "stride": [1] * 3, "padding": [1] * 6, "dilation": [1] * 3}
DOUBLES = dict.fromkeys(NAMES, torch.float64)

# Changes to GOOD (a tensor's shape or dtype, or an option), and a pattern for the message.
BAD_CALLS = [
    ({"input": (4, 8, 8)}, r"input must have 4 dimensions .* has 3.*unsqueeze\(0\)"),
    ({"input": ()}, "input must have 4 dimensions .* has 0"),
    ({"offset": (2, 9, 2, 8, 8)}, "offset must have 4 dimensions .* has 5"),
    ({"weight": (6, 36)}, "weight must have 4 dimensions .* has 2"),
    ({"bias": (1, 6, 1, 1)}, "bias must have 1 dimension .* has 4"),
    ({"mask": (9, 8, 8)}, "mask must have 4 dimensions .* has 3"),
    ({"input": torch.uint8}, r"input must be float32.* is uint8.*\.float\(\)"),
    ({"offset": torch.int64}, "offset must be float32.* is int64"),
    ({"mask": torch.bool}, "mask must be float32.* is bool"),
    ({"weight": torch.complex64}, "weight must be float32.* is complex64"),
    ({"weight": torch.float16}, "weight is float16 but input is float32.*autocast"),
    ({"bias": torch.float64}, "bias is float64 but input is float32"),
    ({"offset": torch.float64}, "offset is float64 but input is float32.*NumPy"),
    ({**DOUBLES, "mask": torch.float32}, r"mask is float32 but input is float64.*\.double\(\)"),
    ({"input": (2, 0, 8, 8)}, "input has shape .* only the batch may be empty"),
    ({"input": (2, 4, 0, 8)}, "input has shape .* only the batch may be empty"),
    ({"weight": (6, 0, 3, 3)}, "weight has shape .* only the batch may be empty"),
    ({"weight": (6, 4, 0, 3)}, "weight has shape .* only the batch may be empty"),
    ({"weight": (6, 3, 3, 3)}, "input has 4 channels but weight.* takes 3 per group"),
    ({"weight": (6, 8, 3, 3)}, "input has 4 channels but weight.* takes 8 per group"),
    ({"weight": (6, 1, 3, 3)}, "6 output channels, which 4 groups do not divide"),
    ({"bias": (5,)}, "bias has 5 values but weight has 6 output channels"),
    ({"stride": [0, 0]}, "stride must be at least 1 but is 0"),
    ({"stride": [1, -1]}, r"stride must be at least 1 but is \(1, -1\)"),
    ({"dilation": [0, 0]}, "dilation must be at least 1 but is 0"),
    ({"padding": [-1, -1, 1, 1]}, "padding must be at least 0 but is -1"),
    ({"padding": [1, 1, 1, -2]}, r"padding must be at least 0 but is \(1, -2\)"),
    ({"stride": [1, 1, 1]}, "stride must have 2 values .* has 3"),
    ({"padding": [1, 1]}, "padding must have 4 values .* has 2"),
    ({"dilation": []}, "dilation must have 2 values .* has 0"),
    ({"dilation": [5, 5]}, "kernel is larger than the padded input .*dilation 5"),
    ({"input": (2, 4, 2, 8), "padding": [0] * 4, "stride": [2, 2]}, "kernel is larger than"),
    ({"stride": [2**62, 1]}, "stride is .* too large"),
    ({"dilation": [2**63 - 1] * 2}, "dilation is .* too large"),
    ({"dilation": [2**48] * 2}, "kernel is larger than the padded input"),
    ({"padding": [2**63 - 1] * 4}, "padding is .* too large"),
    ({"padding": [2**48] * 4}, "the padded input is too large"),
    ({"padding": [2**40] * 4}, "the output would have shape .* too large"),
    ({"input": (2, 4, 2**25, 2**25)}, "input has shape .* too large"),
    ({"offset": (2, 0, 8, 8)}, "the shape of the offset .* 0 channels .* needs 18"),
    ({"offset": (2, 9, 8, 8)}, "the shape of the offset .* 9 channels .* needs 18"),
    ({"offset": (2, 27, 8, 8)}, r"27 channels.*still holds the mask: split .*\[:, :18\]"),
    ({"offset": (2, 54, 8, 8)}, r"3 offset groups.*still holds the mask: split .*\[:, :36\]"),
    (
        {"input": (2, 64, 8, 8), "weight": (6, 64, 3, 3), "offset": (2, 126, 8, 8)},
        "7 offset groups .* must divide the input's 64 channels",
    ),
    ({"offset": (1, 18, 8, 8)}, "offset has batch size 1 but input has 2"),
    ({"mask": (3, 9, 8, 8)}, "mask has batch size 3 but input has 2"),
    ({"mask": (2, 18, 8, 8)}, r"mask.shape\[1\] is not valid: mask has 18 .* needs 9"),
    ({"stride": [2, 2]}, "offset is 8x8 but the output is 4x4 .*\n.*needs stride=2 too"),
    (
        {"stride": [2, 2], "offset": (2, 18, 4, 4)},
        "mask is 8x8 but the output is 4x4 .*\n.*predicts the mask probably needs stride=2",
    ),
    ({"offset": (2, 18, 6, 6)}, "offset is 6x6 but the output is 8x8 .*\n.*needs padding=1"),
    ({"dilation": [2, 2]}, "offset is 8x8 but the output is 6x6 .*\n.*needs dilation=2"),
    ({"padding": [0] * 4}, "8x8 is the input's size"),
    ({"padding": [0, 0, 1, 1]}, "the output is 7x7 .*padding 0 before and 1 after"),
    ({"offset": (2, 18, 4, 16)}, "offset is 4x16 but the output is 8x8"),
    ({**GOOD_1D, "input": (2, 4, 1, 8)}, r"deform_conv1d: input .*\(batch, channels, length\)"),
    ({**GOOD_1D, "offset": (2, 4, 8)}, "deform_conv1d: .* 4 channels .* needs 3"),
    ({**GOOD_1D, "stride": [3]}, "deform_conv1d: offset is 8 but the output is 3"),
    ({**GOOD_3D, "weight": (6, 4, 3, 3)}, "deform_conv3d: weight must have 5 .*kernel depth"),
    ({**GOOD_3D, "offset": (2, 54, 3, 4, 5)}, "deform_conv3d: .* 3x3x3 kernel needs 81"),
    ({**GOOD_3D, "stride": [1, 2, 1]}, r"output is 3x2x5 .*\n.*stride=\(1, 2, 1\)"),
]


def build(changes, device):
    """The operator and its arguments. The tensors are expanded, so any size is free."""
    arguments = []
    for name, default in GOOD.items():
        value = changes.get(name, default)
        if name in NAMES and value is not None:
            shape, dtype = (default, value) if isinstance(value, torch.dtype) else (value, None)
            value = torch.zeros((), dtype=dtype, device=device).expand(shape)
        arguments.append(value)
    return f"deform_conv{changes.get('rank', 2)}d", (*arguments, True)


def message_of(pattern, function, *arguments):
    with pytest.raises(RuntimeError, match=pattern) as caught:
        function(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(("changes", "pattern"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_native_checks_and_shape_rule_agree(device, changes, pattern):
    name, arguments = build(changes, device)
    op, backward = (getattr(torch.ops.deformkit, name + end) for end in ("", "_backward"))
    native = message_of(pattern, op, *arguments)
    fake = message_of(pattern, op, *build(changes, "meta")[1])
    assert fake == native
    message_of(pattern, backward, torch.zeros(2, 6, 8, 8, device=device), *arguments, [True] * 5)
    with force_portable():
        assert message_of(pattern, op, *arguments) == fake


@pytest.mark.parametrize("changes", [row[0] for row in BAD_CALLS], ids=range(len(BAD_CALLS)))
def test_without_a_library_the_shape_rule_still_names_the_argument(changes, monkeypatch):
    name, arguments = build(changes, "meta")
    monkeypatch.setattr(deformkit, "__path__", [])
    with pytest.raises(deformkit.ArgumentError, match=rf"^{name}: .*({'|'.join(GOOD)}|output).*\d"):
        OPERATORS[name].check(*arguments)


def test_symbolic_sizes_get_the_advice_and_no_guard():
    mode = FakeTensorMode(shape_env=ShapeEnv())
    input = mode.from_tensor(torch.zeros(2, 4, 8, 7), static_shapes=False)
    with mode:
        offset, weight = (
            input.new_empty(input.shape[0], 27, *input.shape[2:]),
            torch.ones(6, 4, 3, 3),
        )
    guards, options = len(mode.shape_env.guards), ([1, 1], [1] * 4, [1, 1], True)
    with pytest.raises(deformkit.ArgumentError, match="27 channels.*still holds the mask"):
        OPERATORS["deform_conv2d"].check(input, offset, weight, None, None, *options)
    assert isinstance(input.shape[2], torch.SymInt) and len(mode.shape_env.guards) == guards


@pytest.mark.parametrize("dtype", [torch.float64, torch.bool], ids=str)
@pytest.mark.parametrize("spoilt", NAMES[1:])
def test_a_wrong_shape_is_named_before_a_wrong_dtype(device, spoilt, dtype):
    for place in (device, "meta"):
        call = make_call(place)
        tensor = call.tensors[spoilt]
        call.tensors[spoilt] = tensor.narrow(min(tensor.dim() - 1, 1), 0, 3).to(dtype)
        with pytest.raises(deformkit.ArgumentError, match=f"{spoilt}.* (has|takes) 3 "):
            call.function(**call.tensors)


@pytest.mark.parametrize("changes", [{}, GOOD_1D, GOOD_3D, DOUBLES])
def test_the_table_starts_from_good_calls(device, changes):
    name, arguments = build(changes, device)
    assert getattr(torch.ops.deformkit, name)(*arguments).shape[:2] == (2, 6)


def test_a_call_past_a_limit_allocates_nothing():
    huge_image = {"input": (2, 4, 2**22, 2**22), "stride": [2**19] * 2}
    for changes in (huge_image, {"padding": [2**40] * 4}, {"input": (2, 4, 2**25, 2**25)}):
        arguments = build(changes, "cpu")[1]
        backward = (torch.zeros(2, 6, 8, 8), *arguments, [True] * 5)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            message_of("too large.*limit", torch.ops.deformkit.deform_conv2d, *arguments)
            message_of("too large.*limit", torch.ops.deformkit.deform_conv2d_backward, *backward)
        names = {event.name for event in profile.events()}
        assert names == {"deformkit::deform_conv2d", "deformkit::deform_conv2d_backward"}


def test_results_that_no_memory_holds_name_the_operator_and_their_size():
    batch = 2**37
    huge = {name: (batch, *GOOD[name][1:]) for name in ("input", "offset", "mask")}
    arguments = build(huge, "cpu")[1]

    def pattern(name, sizes):
        mebibytes, shape = math.prod(sizes) * 4 // 2**20, re.escape(str(sizes))
        cause = f"could not allocate {mebibytes} MiB for {name}, of shape {shape}"
        return rf"^deform_conv2d: out of memory on cpu: {cause}\. Use a smaller batch or a smaller"

    output = (batch, 6, 8, 8)
    message_of(pattern("the output", output), torch.ops.deformkit.deform_conv2d, *arguments)
    backward = (torch.zeros(()).expand(output), *arguments, [True] * 5)
    message_of(
        pattern("grad_input", huge["input"]), torch.ops.deformkit.deform_conv2d_backward, *backward
    )


def test_scratch_that_no_memory_holds_names_the_operator_and_its_size():
    # One output pixel, of an expanded image whose staged copy would fill the whole address space.
    side = 7 * 2**20
    shapes = [(1, 1, side, side), (1, 2, 1, 1), (1, 1, 1, 1)]
    tensors = [torch.zeros(()).expand(shape) for shape in shapes]
    pattern = r"^deform_conv2d: out of memory on cpu: could not allocate (\d+) MiB for scratch\. "
    pattern += "Scratch grows with one image and with the weight, not with the batch: use a smaller"
    with pytest.raises(RuntimeError, match=pattern) as caught:
        deformkit.deform_conv2d(*tensors, stride=side)
    assert not isinstance(caught.value, deformkit.ArgumentError)
    mebibytes = int(re.match(pattern, str(caught.value))[1])
    assert mebibytes == pytest.approx(4 * side**2 / 2**20, rel=1e-5)


@pytest.mark.parametrize("on_meta", [False, True])
def test_backward_operator_checks_its_own_arguments(device, on_meta):
    call = make_call("meta" if on_meta else device)
    gradient, everything = call.grad_output, [True] * 5
    for pattern, grad_output, output_mask in [
        ("grad_output has shape .* the shape of the output", gradient[:1], everything),
        ("grad_output has shape .* the shape of the output", gradient[0], everything),
        ("grad_output is float64 but must have the dtype", gradient.double(), everything),
        ("output_mask must have 5 values", gradient, [True]),
    ]:
        message_of(pattern, call.backward_op, grad_output, *call.op_arguments, output_mask)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("caught_as", [ValueError, RuntimeError])
@pytest.mark.parametrize("autocast", [False, True])
def test_errors_are_caught_as_either_of_torchvisions_types(device, rank, caught_as, autocast):
    call = small_call(rank, device, offset_dtype=torch.float32)
    input, *others = call.leaves()
    with torch.autocast(device.type, enabled=autocast):
        with pytest.raises(caught_as, match=f"deform_conv{rank}d: input must have"):
            call.function(input[0], *others)
        with pytest.raises(caught_as, match="offset has batch size 2 but input has 1"):
            call.function(input[:1], *others)


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_on_another_device_is_named(device, name):
    call = make_call(device)
    call.tensors[name] = call.tensors[name].to("meta" if device.type == "cpu" else "cpu")
    with pytest.raises(RuntimeError, match="must be on one device") as caught:
        call.function(**call.tensors)
    assert name in str(caught.value)
    assert all(str(tensor.device) in str(caught.value) for tensor in call.tensors.values())


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"stride": 1.5}, "stride must be an integer.* is 1.5"),
        ({"stride": None}, "stride must be an integer.* is None"),
        ({"stride": torch.ones(2, 9, 6, 7)}, "stride must be an integer.* a tensor.*order"),
        ({"dilation": (1, 1.0)}, "dilation must be an integer"),
        ({"stride": (1, 1, 1)}, "stride must have 2 values .* has 3"),
        ({"padding": (1, 1, 1, 1)}, "padding must have 2 values .* has 4"),
        ({"padding": "full"}, "padding must be 'same', 'valid' or integers but is 'full'"),
        ({"padding": "same", "stride": 2}, "padding='same' needs stride 1"),
        ({"padding": "same", "dilation": 0}, "dilation must be at least 1"),
        ({"padding": "same", "weight": torch.ones(6, 4, 3)}, "weight must have 4 dimensions"),
        ({"padding": 2**70}, "padding is .* too large"),
        ({"input": None}, "input must be a tensor but is None"),
        ({"offset": None}, "offset must be a tensor but is None"),
        ({"offset": np.zeros((2, 36, 6, 7))}, "offset must be a tensor but is of type ndarray"),
        ({"bias": 1}, "bias must be a tensor but is of type int"),
        ({"input": torch.ones(2, 4, 6, 7).to_sparse()}, "input must be a dense tensor"),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_bad_python_arguments(changes, pattern, autocast):
    with torch.autocast("cpu", enabled=autocast), pytest.raises(ValueError, match=pattern):
        deformkit.deform_conv2d(**{**make_call().tensors, "padding": 1, **changes})


@pytest.mark.parametrize("one", [[1, 1], np.int64(1), np.array([1, 1]), torch.Size([1, 1])])
def test_options_may_be_any_kind_of_integer(one):
    call = make_call()
    found = FUNCTIONS[2](**call.tensors, stride=one, padding=one, dilation=one)
    assert torch.equal(found, call.function(**call.tensors))


def test_bad_calls_raise_under_torch_func_too():
    call = make_call()
    input, offset, *others = call.tensors.values()
    with pytest.raises(ValueError, match="offset is 3x7 but the output is 6x7"):
        torch.func.grad(lambda x: call.function(x, offset[:, :, :3], *others).sum())(input)


def test_a_missing_library_warns_once_and_still_gives_the_result():
    run_python("""
        import pathlib, warnings
        import torch

        is_file = pathlib.Path.is_file
        pathlib.Path.is_file = lambda path: "libdeformkit" not in path.name and is_file(path)
        from conv_cases import make_call

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_call().check()
            make_call().check()
        (message,) = [str(w.message) for w in caught if w.category.__name__ == "FallbackWarning"]
        assert "portable path on cpu" in message and "lacks libdeformkit_c" in message
    """)


def test_falling_back_is_an_error_in_these_tests():
    with pytest.raises(FallbackWarning, match="portable path on cpu, because this test asks"):
        warn_fallback("cpu", "this test asks")
