"""The kernels and the private operators that the libraries of src/torch would register."""

import itertools
from collections.abc import Sequence
from ctypes import addressof, byref, c_char_p, c_void_p, cast
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.c_api import header
from deformkit._runtime.c_api.plan import Plan
from deformkit._runtime.checks import check_reach
from deformkit._runtime.cuda import ROUTES
from deformkit._runtime.internals import is_watched, openmp_entry_points
from deformkit._runtime.library import note_failure
from deformkit._runtime.operator import Operator
from deformkit._runtime.schemas import SCHEMAS
from deformkit._torch_version import HAS_STABLE_ABI, tensor_guard

# More than the layers of any one network. A plan takes a few KiB, and up to 32 KiB of scratch.
_KEPT_PLANS = 256
_SWITCHES = (
    "*, bool deterministic, bool allow_tf32, bool widen_float16, str route, int chunk_bytes, "
    "int pass_images"
)
_Key = tuple[Any, ...]
_PLAIN_TYPES = {type(None), bool, int, float, tuple}
_PLANS_RESULTS = "(str, int, int)"


class Kernels:
    def __init__(self, path: Path, registry: torch.library.Library) -> None:
        self._library = header.Library(path)
        if not self._library.deformkit_has_cuda():
            note_failure("cuda", f"{path.name} was built without CUDA")
        self._plans: dict[_Key, Plan] = {}
        self._isa = c_char_p()
        # A second pool would fight PyTorch's. Where that is out of reach, a run starts threads.
        self._openmp = (c_void_p * 3)(*(cast(f, c_void_p) for f in openmp_entry_points()))
        for schema, kernel in (
            ("_cpu_isa() -> str", lambda: self._cpu_isa().decode()),
            ("_cpu_isas() -> str[]", self._cpu_isas),
            ("_cuda_obstacle(Tensor tensor) -> str", self._cuda_obstacle),
        ):
            registry.impl(registry.define(schema), kernel, "CompositeExplicitAutograd")

    def register(self, registry: torch.library.Library, operator: Operator) -> None:
        name = operator.name

        def define(private_name: str, model: str, more: str = "", results: str = "") -> str:
            arguments, _, models_results = SCHEMAS[model].removeprefix(model).partition(") -> ")
            return registry.define(
                f"{private_name}{arguments}{more}) -> {results or models_results}"
            )

        plans = partial(self._explain, operator)
        registry.impl(define(f"_{name}_plans_cpu", name, results=_PLANS_RESULTS), plans, "CPU")
        switches = f", {_SWITCHES}"
        registry.impl(define(f"_{name}_plans_cuda", name, switches, _PLANS_RESULTS), plans, "CUDA")
        for each, is_backward in ((name, False), (f"{name}_backward", True)):
            registry.impl(each, partial(self._run_on_cpu, operator, is_backward), "CPU")
            on_gpu = partial(self._run_on_gpu, operator, is_backward)
            registry.impl(define(f"_{each}_cuda", each, switches), on_gpu, "CUDA")

    def _cpu_isa(self) -> Any:
        if status := self._library.deformkit_default_cpu_isa(byref(self._isa)):
            self._library.check(status)
        return self._isa.value

    def _cpu_isas(self) -> list[str]:
        names = map(self._library.deformkit_cpu_isa, itertools.count())
        return [name.decode() for name in itertools.takewhile(bool, names)]

    def _cuda_obstacle(self, tensor: Tensor) -> str:
        status = self._library.deformkit_check_device(header.CUDA, tensor.device.index or 0)
        if status == header.UNSUPPORTED:
            return self._library.deformkit_last_error().decode()
        self._library.check(status)  # Any other failure may pass, so it must not be remembered.
        return ""

    def _plan(
        self, operator: Operator, is_backward: bool, given: Sequence[Any], **switches: Any
    ) -> Plan:
        """It is for a GPU if there are switches."""
        if switches:
            # `_multiply` would have to widen float16 factors itself.
            chosen = {**switches, "route": ROUTES.index(switches["route"]), "widen_float16": True}
            index = getattr(given[0], "device", torch.device("cuda")).index or 0
            settings, device = header.Settings(**chosen), (header.CUDA, index)
        else:
            settings = header.Settings(threads=torch.get_num_threads(), isa=self._cpu_isa())
            device = (header.CPU, 0)
        plan = Plan(self._library, operator, given, is_backward, settings, device)
        if self._openmp[0]:
            parallel_for = cast(self._library.deformkit_openmp_parallel_for, c_void_p)
            plan.resources.parallel_for, plan.resources.pool = parallel_for, addressof(self._openmp)
        return plan

    def _explain(self, operator: Operator, *given: Any, **switches: Any) -> tuple[str, int, int]:
        forward = self._plan(operator, False, given, **switches)
        grad_output = given[0].new_empty(()).expand(operator.check(*given).sizes)
        everything = [True] * len(operator.tensor_names)
        backward = self._plan(operator, True, (grad_output, *given, everything), **switches)
        text = b"forward: %s\nbackward: %s" % (forward.info.explanation, backward.info.explanation)
        return text.decode(), forward.info.workspace_bytes, backward.info.workspace_bytes

    # A run takes its plan out of the cache, so no other thread can have it, and puts it back last.

    def _run_on_cpu(self, operator: Operator, is_backward: bool, *given: Any) -> Any:
        outline = self._outline(operator, is_backward, given)
        key = (outline, *_describe(given))
        # The latest plan of an outline is kept under that, where `shortcut` finds it.
        plan = self._plans.pop(outline, None)
        if plan is None or plan.key != key:
            if plan is not None:
                self._keep(plan.key, plan)
            plan = self._plans.pop(key, None) or self._plan(operator, is_backward, given)
            plan.key = key
        if plan.guard is None and not HAS_STABLE_ABI:
            plan.guard = tensor_guard(plan.tensors_of(given))
        results = plan.run(given)
        self._keep(outline, plan)
        return results

    def shortcut(self, operator: Operator, is_backward: bool, given: Sequence[Any]) -> Any:
        """Runs a kept plan in half the time that the dispatcher takes to, or else returns None."""
        if type(given[0]) is not Tensor or not given[0].is_cpu or is_watched():
            return None
        try:
            plan = self._plans.pop(outline := self._outline(operator, is_backward, given))
        except (AttributeError, LookupError, RuntimeError, TypeError):
            return None  # The call is new, or has a fault that the kernel will name.
        results = None
        if plan.guard is not None and plan.guard(*plan.tensors_of(given)):
            results = plan.run(given)
        else:
            plan.guard = None
        self._plans[outline] = plan
        return results

    def _outline(self, operator: Operator, is_backward: bool, given: Sequence[Any]) -> _Key:
        """All that a plan depends on, but for the tensors' layouts, which are slow to read."""
        count, weight = is_backward + len(operator.tensor_names), given[is_backward + 2]
        return (
            operator,
            torch.get_num_threads(),
            self._cpu_isa(),
            weight if weight is None else weight.shape,
            given[0] if given[0] is None else given[0].shape,
            *map(type, given[:count]),
            *_describe(given[count:]),
        )

    def _run_on_gpu(
        self, operator: Operator, is_backward: bool, *given: Any, **switches: Any
    ) -> Any:
        places = [(t.device, t.data_ptr() % 16) for t in given if isinstance(t, Tensor)]
        key = (operator, *switches.items(), *places, *_describe(given))
        plan = self._plans.pop(key, None) or self._plan(operator, is_backward, given, **switches)
        plan.resources.stream = torch.cuda.current_stream(given[0].device).cuda_stream
        shapes = given[is_backward + len(operator.tensor_names)]
        if isinstance(shapes, Tensor) and not shapes.is_cpu:
            check_reach(operator.name, "spatial_shapes", shapes)
            shapes = shapes.to(torch.int64).contiguous()
            plan.resources.device_spatial_shapes = shapes.data_ptr()
        failures: list[BaseException] = []
        plan.resources.multiply = header.Multiply(partial(_multiply, plan, given[0], failures))
        try:
            results = plan.run(given)
        except RuntimeError:
            if failures:
                raise failures.pop() from None
            raise
        finally:
            plan.resources.multiply = header.Multiply()
        self._keep(key, plan)
        return results

    def _keep(self, key: _Key, plan: Plan) -> None:
        self._plans[key] = plan
        if len(self._plans) > _KEPT_PLANS:
            self._plans.pop(list(self._plans)[0], None)  # noqa: RUF015 (`list` is atomic)


def _describe(given: Sequence[Any]) -> list[Any]:
    """All that a plan depends on, in a form that can be a key."""
    facts: list[Any] = []
    for argument in given:
        if (kind := type(argument)) is list:
            facts.append(tuple(argument))
        elif kind in _PLAIN_TYPES:
            facts.append(argument)
        elif (dtype := argument.dtype) in header.DTYPES or not argument.is_cpu:
            facts += argument.shape, argument.stride(), dtype
        elif argument.shape[1:] == (2,):
            # Attention's sizes are part of its plan if the host can read them.
            check_reach("multi_scale_deform_attn", "spatial_shapes", argument)
            facts += dtype, str(argument.tolist())
        else:
            facts.append(object())  # No call with such a tensor is valid.
    return facts


def _multiply(
    plan: Plan, first: Tensor, failures: list[BaseException], _: Any, product: Any
) -> int:
    """PyTorch's product. Its matrices lie in the scratch or in `first`, the output's gradient."""
    try:
        storages = [owner.untyped_storage() for owner in (plan.workspace, first)]
        left, right, result = (_as_tensor(view, storages) for view in product.contents)
        # An old bmm gives no float32 sums of bfloat16 factors.
        torch.bmm(left.to(result.dtype), right.to(result.dtype), out=result)
    except BaseException as error:  # ctypes would print it and go on.
        failures.append(error)
    return len(failures)


def _as_tensor(view: header.DLTensor, storages: Sequence[torch.UntypedStorage]) -> Tensor:
    dtype = next(dtype for dtype, code in header.DTYPES.items() if code == tuple(view.dtype))
    storage = next(s for s in storages if 0 <= view.data - s.data_ptr() < s.nbytes())
    start = (view.data - storage.data_ptr()) // dtype.itemsize
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, start, view.shape[:3], view.strides[:3])
