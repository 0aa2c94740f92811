"""Builds deformkit without a network, and checks and times it on this machine's GPU.

Each result is printed as it arrives, and saved in FOLDER/report.txt or FOLDER/timings.jsonl.
PYTHON names the interpreter, and the check ends within TIME_LIMIT seconds (570).
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from shutil import which

from benchmarks.gpu_check.build_package import BUILD, CHECKOUT, SITE
from benchmarks.gpu_check.steps import Report, Stage, Step, run_stages

_GPU_TESTS = "tests/python/runtime/test_cuda_gpu.py"
# It also reads the large libraries from a cold disk, while the build leaves the GPU idle.
_FIRST_USE = """
import os, sys, torch, torchvision
images = torch.ones(8, 8, 8, 8, device=sys.argv[1])
torch.conv2d(images, images @ images).sum().item()
gpu = torch.cuda.get_device_name() if images.is_cuda else "No GPU"
print(f"=> {gpu}, {os.cpu_count()} cores, PyTorch {torch.__version__}, torchvision", end=" ")
print(torchvision.__version__)
"""


def _test_steps(device: str) -> list[Step]:
    rehearsal = device == "cpu"
    pytest = [sys.executable, "-m", "pytest", "-p", "gpu_selection", "-p", "no:cacheprovider"]
    pytest += ["-q", "--tb=short", f"--device={device}"]
    # The other cores are for the steps beside it. More workers would only queue for the GPU.
    workers = min(max((os.cpu_count() or 1) // 2, 1), 8)
    suite = ["tests/python", f"-n{workers}", "--maxschedchunk=8", "--max-worker-restart=200"]
    suite += ["--continue-on-collection-errors", *["--first-of-each-file"] * rehearsal]
    large = ["tests/python/conv/test_conv_large.py", "tests/python/gather/test_gather_values.py"]
    large += [_GPU_TESTS, "-m", "large", "-k", "23_frames or far_end"]
    large += ["--collect-only" if rehearsal else "-n2"]

    def under_sanitizer(tool: str, *options: str) -> Step:
        # Python's imports take longer than the 10 s that the tool would wait for a CUDA call.
        sanitizer = ["compute-sanitizer", "--tool", tool, "--launch-timeout", "600", *options]
        sanitizer += ["--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"]
        tests = [*pytest, _GPU_TESTS, "-k", "test_every_kernel"]
        # Without PyTorch's cache, each tensor is an allocation whose bounds the tool knows.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "DEFORMKIT_SELF_CHECK": "0"}
        return Step(tool, tests if rehearsal else sanitizer + tests, environment)

    steps = [
        Step("tests", pytest + suite),
        Step("full-size", pytest + large),
        # It checks cuBLAS too, which wrong strides of ours would send out of bounds.
        under_sanitizer("memcheck", "--destroy-on-device-error", "kernel"),
        under_sanitizer("racecheck", "--kernel-name", "kernel_substring=deformkit"),
    ]
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    return [replace(step, environment={**step.environment, **threads}) for step in steps]


def stages(timings: Path, device: str) -> list[Stage]:
    """In the order of their worth. Whatever is timed has the machine to itself."""
    python, rehearsal = sys.executable, device == "cpu"

    def timer(name: str, module: str, *arguments: str) -> Step:
        command = [python, "-m", f"benchmarks.gpu_check.{module}", str(timings), *arguments]
        # They check their own results, and one wrong route must not cost the others their times.
        return Step(name, command + ["--rehearse"] * rehearsal, {"DEFORMKIT_SELF_CHECK": "0"})

    build = Step("build", [python, "-m", "benchmarks.gpu_check.build_package"])
    gpu = Step("gpu", [python, "-c", _FIRST_USE, device])
    doctor = Step("self-check", [python, "-m", "deformkit", "doctor"])
    ptxas = Step("ptxas", [python, "tools/check_ptxas.py", str(BUILD)])
    has_cuda = os.environ["DEFORMKIT_CUDA"] == "ON"
    bench = [python, "-m", "benchmarks", "--device", device, "--dtype", "bfloat16"]
    return [
        Stage([build, gpu], is_required=True),
        Stage([doctor, *[ptxas] * has_cuda, *_test_steps(device)], share=0.6),
        Stage([timer("routes", "time_routes")], share=0.4),
        Stage([timer("kernels", "time_kernels")], is_extra=True),
        Stage([timer("more-routes", "time_routes", "--more")], is_extra=True),
        Stage([timer("threads", "time_threads")], is_extra=True),
        Stage([Step("bench", [*bench, "tiny" if rehearsal else "edvr"])], is_extra=True),
    ]


def _gpu_architectures() -> str:
    if not which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return " ".join(sorted(set(answer.stdout.split()))) if answer.returncode == 0 else ""


def _set_environment(rehearsal: bool) -> None:
    env = os.environ
    toolkit = Path(env.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"], str(toolkit)])
    paths = [SITE, CHECKOUT / "tests/python/helpers", *filter(None, [env.get("PYTHONPATH")])]
    env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    env["PYTHONUNBUFFERED"] = "1"
    env["PYTHONWARNINGS"] = "error:deformkit runs its slow portable path"
    # An enabled environment would make torchvision run our kernels. The name is `SUSPENDED` of
    # deformkit's start_up.py, which cannot be imported before the build.
    env["_DEFORMKIT_ENABLE_SUSPENDED"] = "1"
    env["CMAKE_GENERATOR"] = "Ninja"
    env["TORCH_CUDA_ARCH_LIST"] = _gpu_architectures() or env.get("TORCH_CUDA_ARCH_LIST", "9.0")
    wish = env.get("DEFORMKIT_CUDA", "AUTO") if rehearsal else "ON"
    has_cuda = wish == "ON" or (wish == "AUTO" and which("nvcc"))
    # The build reads the first, and the tests of the CUDA library the second.
    env["DEFORMKIT_CUDA"] = env["CUDA"] = "ON" if has_cuda else "OFF"


def _only(names: list[str], all_stages: list[Stage]) -> list[Stage]:
    """A step that is asked for by name is no extra."""
    kept = (
        replace(
            stage,
            steps=[s for s in stage.steps if stage.is_required or s.name in names],
            is_extra=False,
        )
        for stage in all_stages
    )
    return [stage for stage in kept if stage.steps]


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(
        "tools/gpu_check.sh",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("steps", nargs="*", metavar="STEP", help="only these, after the build")
    parser.add_argument(
        "--rehearse", action="store_true", help="run every step that can on the CPU, in miniature"
    )
    arguments = parser.parse_intermixed_args()
    time_limit = os.environ.get("TIME_LIMIT", "3600" if arguments.rehearse else "570")
    if not time_limit.isdecimal():
        parser.error(f"TIME_LIMIT must be a whole number of seconds, got {time_limit!r}")

    _set_environment(arguments.rehearse)
    folder = arguments.folder.resolve()
    chosen = stages(folder / "timings.jsonl", "cpu" if arguments.rehearse else "cuda")
    names = [step.name for stage in chosen for step in stage.steps]
    if unknown := [name for name in arguments.steps if name not in names]:
        parser.error(f"no step is named {unknown[0]!r}; the steps are {', '.join(names)}")
    if arguments.steps or arguments.rehearse:
        chosen = _only(arguments.steps or names, chosen)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "timings.jsonl").write_text("")
    except OSError as error:
        parser.error(f"FOLDER must be a folder that can be written to: {error}")

    os.chdir(CHECKOUT)
    # Both end the steps. A shell's background job would ignore the first, and hand that on.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with (folder / "report.txt").open("w") as file:
        report = Report(file, start)
        passed = run_stages(chosen, int(time_limit), report)
        if arguments.rehearse:
            report.write("This was a rehearsal: nothing ran on a GPU, and its times mean nothing.")
    print(f"The report is {file.name}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
