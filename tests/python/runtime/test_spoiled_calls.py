"""Every operator, given spoilt arguments, returns the right result or raises a clear error.

To cover another operator, add its `Subject` to SUBJECTS.
"""

import dataclasses
import functools
import random
import re
import sys
import warnings
from collections.abc import Callable

import pytest
import torch

import deformkit
from conv_cases import FUNCTIONS, NAMES, RANKS, small_call
from conv_reference import reference_conv
from deformkit._runtime.operator import OPERATORS
from emulated_gpu import needs_a_real_gpu
from gather_cases import aggregate_call, attention_call
from gather_reference import reference_aggregate, reference_attention
from spoilers import spoilers_for
from support import assert_near, run_python

RANDOM_CALLS = 200


@dataclasses.dataclass
class Subject:
    """A good call of a public function, with its arguments by name."""

    function: Callable
    public_arguments: dict
    grad_output: torch.Tensor
    # Turns those into the raw operator's arguments, by name and in order.
    to_raw: Callable
    # (raw arguments, grad_output) -> the float64 "output" and gradients, by name.
    reference: Callable


def with_lists(rank, public):
    lists = {
        name: [value] * rank if isinstance(value, int) else list(value)
        for name, value in public.items()
        if name in ("kernel_size", "stride", "padding", "dilation")
    }
    return public | lists | {"padding": lists["padding"] * 2}


def conv_subject(rank, device):
    def reference(given, grad_output):
        options = (given["stride"], given["padding"][:rank], given["dilation"])
        tensors = {name: given[name] for name in NAMES}
        return reference_conv(tensors, grad_output, *options, given["edge_gradient"])

    call = small_call(rank, device, size=(3, 5, 2)[:rank], kernel=(2, 1, 1)[:rank])
    options = ("stride", "padding", "dilation", "edge_gradient")
    public = call.tensors | {name: getattr(call, name) for name in options}
    to_raw = functools.partial(with_lists, rank)
    return Subject(FUNCTIONS[rank], public, call.grad_output, to_raw, reference)


def gather_subject(call, to_raw, gather_reference, reference_options):
    names = OPERATORS[call.name].tensor_names

    def reference(given, grad_output):
        tensors = [given[name] for name in names]
        results = gather_reference(tensors, grad_output, given | reference_options(given))
        return dict(zip(["output", *names], results, strict=True))

    public = dict(zip(names, call.tensors, strict=True)) | call.options
    return Subject(getattr(deformkit, call.name), public, call.grad_output, to_raw, reference)


def aggregate_subject(device):
    return gather_subject(
        aggregate_call(device, kernel_size=(2, 1), size=(4, 3)),
        functools.partial(with_lists, 2),
        reference_aggregate,
        lambda given: {"padding": given["padding"][:2]},
    )


def attention_subject(device):
    def to_raw(public):
        raw = dict(public)
        shapes, edge_gradient = raw.pop("spatial_shapes"), raw.pop("edge_gradient")
        sizes = [size for level in shapes for size in level]
        return raw | {"spatial_shapes": None, "level_sizes": sizes, "edge_gradient": edge_gradient}

    return gather_subject(
        attention_call(device, points=1),
        to_raw,
        reference_attention,
        lambda given: {"spatial_shapes": torch.tensor(given["level_sizes"]).view(-1, 2)},
    )


SUBJECTS = {f"deform_conv{rank}d": functools.partial(conv_subject, rank) for rank in RANKS}
SUBJECTS |= {"deform_aggregate2d": aggregate_subject, "multi_scale_deform_attn": attention_subject}


def spoilt_calls(arguments, seed):
    """(recipe, arguments): each spoiler alone, then several at once."""
    for name, value in arguments.items():
        for label, spoil in spoilers_for(value).items():
            yield [(name, label)], arguments | {name: spoil(value)}
    rng = random.Random(seed)
    for _ in range(RANDOM_CALLS):
        spoilt, recipe = dict(arguments), []
        names = rng.sample(list(arguments), rng.randint(2, min(6, len(arguments))))
        label = None
        for name in names:
            choices = spoilers_for(spoilt[name], last=name == names[-1])
            # The same change to several tensors often keeps a call valid.
            if label not in choices or rng.random() < 0.2:
                label = rng.choice(list(choices))
            spoilt[name] = choices[label](spoilt[name])
            recipe.append((name, label))
        yield recipe, spoilt


def assert_clear(error, operator_name, names):
    assert isinstance(error, (RuntimeError, ValueError)), repr(error)
    head, _, text = str(error).split("\n")[0].partition(operator_name)
    assert head in ("", "deformkit::"), repr(error)
    assert re.search("|".join([*names, "kernel", "output"]), text), repr(error)


def assert_right(found, expected, dtypes):
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    for name, result in found.items():
        assert_near(result, expected[name], name, least_scale=3.0, dtype=coarsest)


def test_no_operator_is_left_out():
    assert set(SUBJECTS) == set(OPERATORS)


@pytest.mark.parametrize("entry", ["public", "forward", "backward"])
@pytest.mark.parametrize("name", SUBJECTS)
def test_right_result_or_clear_error(device, name, entry):
    subject, operator = SUBJECTS[name](device), OPERATORS[name]
    good = (
        subject.public_arguments if entry == "public" else subject.to_raw(subject.public_arguments)
    )
    if entry == "backward":
        output_mask = [True] * len(operator.tensor_names)
        good = {"grad_output": subject.grad_output, **good, "output_mask": output_mask}
    originals = {key: value.clone() for key, value in good.items() if torch.is_tensor(value)}

    def is_accepted(given):
        try:
            if entry == "public":
                result = subject.function(**given)
            else:
                result = getattr(operator, f"{entry}_op")(*given.values())
        except Exception as error:
            assert_clear(error, name, good)
            return False
        raw = subject.to_raw(given) if entry == "public" else given
        if entry == "backward":
            gradients = zip(operator.tensor_names, result, given["output_mask"], strict=True)
            found = {key: t for key, t, wanted in gradients if wanted and raw[key] is not None}
            expected = subject.reference(raw, given["grad_output"])
        else:
            found, expected = {"output": result}, subject.reference(raw, torch.zeros_like(result))
        dtypes = [raw[operator.tensor_names[0]].dtype, *(t.dtype for t in found.values())]
        assert_right(found, expected, dtypes)
        return True

    assert is_accepted(good)
    outcomes, faults = [], []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Casting complex values")
        for recipe, given in spoilt_calls(good, f"{name} {entry}"):
            try:
                outcomes.append(is_accepted(given))
            except Exception as error:
                faults.append(f"{recipe}: {error!r}")
    assert not faults, "\n".join(faults[:20])
    assert 20 < sum(outcomes) < len(outcomes) - 100
    assert all(torch.equal(good[key], original) for key, original in originals.items())


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc's allocator")
@needs_a_real_gpu("speed")
def test_ten_thousand_calls_leave_no_memory_behind(device):
    code = """
        import contextlib, ctypes, gc, itertools, sys
        import torch
        from test_spoiled_calls import OPERATORS, SUBJECTS

        device = torch.device(sys.argv[1])
        torch.set_num_threads(1)
        subjects = {name: make(device) for name, make in SUBJECTS.items()}

        class HeapInfo(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        heap_info = ctypes.CFUNCTYPE(HeapInfo)(("mallinfo2", ctypes.CDLL(None)))

        def bytes_after(calls):
            for name in itertools.islice(itertools.cycle(subjects), calls):
                subject, given = subjects[name], dict(subjects[name].public_arguments)
                # Fresh tensors, so that a leaked reference keeps memory alive.
                for key in OPERATORS[name].tensor_names:
                    given[key] = given[key].clone().requires_grad_()
                subject.function(**given).backward(subject.grad_output.clone())
                with contextlib.suppress(ValueError):
                    subject.function(**given | {key: given[key][None]})
                    sys.exit("a bad call passed")
            # Bytes in use, because the resident size moves in steps as large as a small leak.
            gc.collect()
            counts = heap_info().counts
            mapped, in_heap = counts[4], counts[7]
            on_gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
            return mapped + in_heap + 16 * sys.getallocatedblocks() + on_gpu

        before = bytes_after(500)
        print(bytes_after(10_000) - before)
    """
    # The smallest block that Python hands out, leaked once a call, would come to 160,000 bytes.
    assert int(run_python(code, device)) < 100_000
