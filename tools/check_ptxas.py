"""Checks what `ptxas -v` said of each CUDA kernel: it fits its launch bounds and spills nothing."""

import argparse
import dataclasses
import re
import sys
from pathlib import Path

REGISTERS_PER_MULTIPROCESSOR = 65536
REGISTER_GRANULE = 8

REPORT = re.compile(
    r"Compiling entry function '(?P<name>\w+)' for 'sm_(?P<arch>\d+)\w*'.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores.*?"
    r"Used (?P<registers>\d+) registers",
    re.DOTALL,
)
# The last template arguments of kernel_entry in src/cuda/launch.h.
BOUNDS = re.compile(r"Li(\d+)ELi(\d+)EEEv")


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    arch: int
    stack: int
    spills: int
    registers: int

    def faults(self) -> list[str]:
        bounds = BOUNDS.search(self.name)
        if bounds is None:
            return ["has no launch bounds: launch it through kernel_entry"]
        threads, blocks = map(int, bounds.groups())
        faults = []
        granted = -(-self.registers // REGISTER_GRANULE) * REGISTER_GRANULE
        if granted * threads * blocks > REGISTERS_PER_MULTIPROCESSOR:
            faults.append(f"{self.registers} registers do not fit {blocks} x {threads} threads")
        if self.spills or self.stack:
            faults.append(f"spills {self.spills} bytes and has a stack of {self.stack}")
        return faults


def read_kernels(log: str) -> list[Kernel]:
    return [
        Kernel(match["name"], *map(int, match.group("arch", "stack", "spills", "registers")))
        for match in REPORT.finditer(log)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a CMake build folder with the CUDA kernels")
    logs = sorted((parser.parse_args().build / "src" / "cuda").rglob("*.ptxas"))
    kernels = [kernel for log in logs for kernel in read_kernels(log.read_text())]
    if not kernels:
        parser.error("ptxas reported no kernel")
    faults = [f"sm_{k.arch} {k.name}: {fault}" for k in kernels for fault in k.faults()]
    architectures = ", ".join(f"sm_{arch}" for arch in sorted({k.arch for k in kernels}))
    print(*faults, f"{len(kernels)} kernels for {architectures}: {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
