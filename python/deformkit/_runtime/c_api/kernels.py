"""The kernels and the private operators that the libraries of src/torch would register."""

import itertools
from collections import OrderedDict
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
from deformkit._runtime.internals import openmp_entry_points
from deformkit._runtime.library import note_failure
from deformkit._runtime.operator import Operator
from deformkit._runtime.schemas import SCHEMAS

# More than the layers of any one network. A plan takes a few KiB, and up to 32 KiB of scratch.
_KEPT_PLANS = 256
_SWITCHES = (
    "*, bool deterministic, bool allow_tf32, bool widen_float16, str route, int chunk_bytes, "
    "int pass_images"
)
_PLANS_RESULTS = "(str, int, int)"


class Kernels:
    def __init__(self, path: Path, registry: torch.library.Library) -> None:
        self._library = header.Library(path)
        if not self._library.deformkit_has_cuda():
            note_failure("cuda", f"{path.name} was built without CUDA")
        self._plans: OrderedDict[tuple[Any, ...], Plan] = OrderedDict()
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
        return self._library.deformkit_last_error().decode() if status else ""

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
        key = (operator, torch.get_num_threads(), self._cpu_isa(), *map(_describe, given))
        plan = self._plans.pop(key, None) or self._plan(operator, is_backward, given)
        results = plan.run(given)
        self._keep(key, plan)
        return tuple(results) if is_backward else results[0]

    def _run_on_gpu(
        self, operator: Operator, is_backward: bool, *given: Any, **switches: Any
    ) -> Any:
        places = [(t.device, t.data_ptr() % 16) for t in given if isinstance(t, Tensor)]
        key = (operator, *switches.items(), *places, *map(_describe, given))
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
        return tuple(results) if is_backward else results[0]

    def _keep(self, key: tuple[Any, ...], plan: Plan) -> None:
        self._plans[key] = plan
        if len(self._plans) > _KEPT_PLANS:
            self._plans.popitem(last=False)


def _describe(argument: Any) -> Any:
    """All that a plan depends on, in a form that can be a key."""
    if type(argument) is list:
        return tuple(argument)
    if not isinstance(argument, Tensor):
        return argument
    dtype = argument.dtype
    # Attention's sizes are part of its plan if the host can read them.
    if not dtype.is_floating_point and argument.is_cpu and argument.shape[1:] == (2,):
        check_reach("multi_scale_deform_attn", "spatial_shapes", argument)
        return dtype, str(argument.tolist())
    return argument.shape, argument.stride(), dtype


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
