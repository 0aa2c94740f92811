"""Times each kernel of a training step, on every route.

It has a process to itself, because launches may stay slower once a profiler has run.
"""

import collections
import re
from dataclasses import replace

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import contestants
from benchmarks.gpu_check import records
from benchmarks.gpu_check.sweeps import gathers, layers, plans
from benchmarks.runner import Job, applied, make_step
from deformkit._cli.bench.timer import TRAINING

_STEPS = 3


def _kernel_times(job: Job) -> dict[str, list[float]]:
    """The microseconds of each launch in `_STEPS` steps. In a rehearsal, operators stand in."""
    kind = job.setup.device.upper()
    device = torch.get_device_module(job.setup.device)
    with applied(job.setup):
        step = make_step(job, job.case.tensors(job.setup))
        step()
        device.synchronize()
        with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
            for _ in range(_STEPS):
                step()
            device.synchronize()
    times = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == getattr(DeviceType, kind):
            times[event.name].append(event.time_range.elapsed_us())
    if not any("deformkit" in name for name in times):
        raise RuntimeError(f"The profiler saw no kernel of ours in {job.case.name}: {list(times)}")
    return times


def main() -> None:
    arguments = records.parser(__doc__).parse_args()
    for sweep in (layers("bf16", 8), gathers("bf16"), layers("TF32", 8), gathers("fp32")):
        sweep = sweep.rehearsal() if arguments.rehearse else sweep
        for case in sweep.cases:
            found = plans(case, sweep.setup)
            for route in list(filter(None, found)) or [""]:
                job = Job(case, contestants.ours(case), replace(sweep.setup, route=route), TRAINING)
                kernels = {
                    name: {"microseconds": sum(times) / _STEPS, "launches": len(times) / _STEPS}
                    for name, times in _kernel_times(job).items()
                }
                where = {"sweep": sweep.title, "name": case.name, "route": route}
                records.save(arguments.timings, **where, plan=found[route], kernels=kernels)
                print(f"\n{', '.join(filter(None, where.values()))}\n{found[route]}".rstrip())
                for name, kernel in kernels.items():
                    brief = re.sub(r"^void |deformkit::|cuda::|\(anonymous namespace\)::", "", name)
                    print(
                        f"{kernel['microseconds']:9.1f} us in {kernel['launches']:3g}  {brief:.120}"
                    )


if __name__ == "__main__":
    main()
