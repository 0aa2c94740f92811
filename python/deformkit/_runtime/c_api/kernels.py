"""The kernels and the private operators that the libraries of src/torch would register."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from ctypes import addressof, byref, c_char_p, c_void_p, cast
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.c_api import header
from deformkit._runtime.c_api.plan import Plan
from deformkit._runtime.checks import check_reach
from deformkit._runtime.cuda import ROUTES, Switches
from deformkit._runtime.internals import is_watched, openmp_entry_points
from deformkit._runtime.library import note_failure
from deformkit._runtime.operator import Operator
from deformkit._runtime.schemas import SCHEMAS
from deformkit._torch_version import HAS_STABLE_ABI, tensor_guard

# More than any one network has: of sizes, and of plans for one size. A plan takes a few KiB.
_KEPT_SIZES, _KEPT_ALIKE = 256, 8
_PLANS_RESULTS = "(str, int, int)"


class Kernels:
    def __init__(self, path: Path, registry: torch.library.Library) -> None:
        self._library = header.Library(path)
        if not self._library.deformkit_has_cuda():
            note_failure("cuda", f"{path.name} was built without CUDA")
        # By operator and sizes. A run takes its plan out, so that no other thread can have it.
        self._plans: dict[tuple[Any, ...], list[Plan]] = {}
        self._isa = c_char_p()
        self._read_isa = partial(self._library.deformkit_default_cpu_isa, byref(self._isa))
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
        fields = Switches.__annotations__.items()
        switches = ", *" + "".join(f", {kind.__name__} {field}" for field, kind in fields)
        registry.impl(define(f"_{name}_plans_cuda", name, switches, _PLANS_RESULTS), plans, "CUDA")
        for each, is_backward in ((name, False), (f"{name}_backward", True)):
            registry.impl(each, partial(self._run_on_cpu, operator, is_backward), "CPU")
            on_gpu = partial(self._run_on_gpu, operator, is_backward)
            registry.impl(define(f"_{each}_cuda", each, switches), on_gpu, "CUDA")

    def _cpu_isa(self) -> Any:
        if status := self._read_isa():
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

    def _take(
        self, operator: Operator, is_backward: bool, given: Any, *place: Any, **switches: Any
    ) -> tuple[Plan, list[Plan]]:
        """A kept or a new plan, and the list that it goes back to."""
        sizes = (getattr(given[at], "shape", None) for at in (0, is_backward + 2))
        key, facts = (operator, is_backward, *sizes), [place, switches, *map(_facts, given)]
        plans = self._plans[key] = self._plans.pop(key, [])
        del plans[:-_KEPT_ALIKE]
        if len(self._plans) > _KEPT_SIZES:
            self._plans.pop(list(self._plans)[0], None)  # noqa: RUF015 (`list` is atomic)
        for plan in plans:
            if plan.facts == facts:
                with suppress(ValueError):  # Another thread was quicker.
                    plans.remove(plan)
                    return plan, plans
        plan = self._plan(operator, is_backward, given, **switches)
        plan.facts = facts
        return plan, plans

    def _run_on_cpu(self, operator: Operator, is_backward: bool, *given: Any) -> Any:
        cpu = torch.get_num_threads(), self._cpu_isa()
        plan, plans = self._take(operator, is_backward, given, cpu)
        if plan.pattern is None and not HAS_STABLE_ABI:
            plan.pattern = _pattern(cpu, given)
        results = plan.run(given)
        plans.append(plan)
        return results

    def shortcut(self, operator: Operator, is_backward: bool, given: Sequence[Any]) -> Any:
        """Runs a kept plan in half the time that the dispatcher takes to, or else returns None."""
        if type(first := given[0]) is not Tensor or not first.is_cpu or is_watched():
            return None
        try:
            plans = self._plans[operator, is_backward, first.shape, given[is_backward + 2].shape]
            present_cpu = torch.get_num_threads(), self._read_isa() or self._isa.value
            for plan in plans:
                if pattern := plan.pattern:
                    cpu, options_of, options, tensors_of, guard = pattern
                    if cpu == present_cpu and options == options_of(given):
                        if guard(*tensors_of(given)):
                            break
                        plan.pattern = None
            else:
                return None
            plans.remove(plan)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return None  # The call is new, or has a fault that the kernel will name.
        results = plan.run(given)
        plans.append(plan)
        return results

    def _run_on_gpu(
        self, operator: Operator, is_backward: bool, *given: Any, **switches: Any
    ) -> Any:
        places = [(t.device, t.data_ptr() % 16) for t in given if isinstance(t, Tensor)]
        plan, plans = self._take(operator, is_backward, given, places, **switches)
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
        plans.append(plan)
        return results


def _facts(argument: Any) -> Any:
    """All that a plan depends on."""
    if not isinstance(argument, Tensor):
        return argument
    if argument.dtype in header.DTYPES or not argument.is_cpu or argument.shape[1:] != (2,):
        return argument.shape, argument.stride(), argument.dtype
    # Attention's sizes are part of its plan if the host can read them.
    check_reach("multi_scale_deform_attn", "spatial_shapes", argument)
    return argument.dtype, argument.tolist()


def _pattern(cpu: Any, given: Sequence[Any]) -> tuple[Any, ...]:
    """How `shortcut` knows a call like this one, which has reached the kernel as it is."""
    tensors = [at for at, argument in enumerate(given) if isinstance(argument, Tensor)]
    tensors_of, last = itemgetter(*tensors), tensors[-1]
    options_of: Any = itemgetter(*(at for at in range(len(given)) if at not in tensors))
    if given[last].dtype not in header.DTYPES:
        options_of = lambda given: [*map(_facts, given[last:])]  # noqa: E731
    return cpu, options_of, options_of(given), tensors_of, tensor_guard(tensors_of(given))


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
