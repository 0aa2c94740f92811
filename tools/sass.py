"""Reads the machine code of CUDA kernels from cuobjdump's listing, and finds its loops."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z0-9_.]+)\s*(.*?)\s*;")
REGISTER = re.compile(r"\bR(\d+)")


@dataclasses.dataclass(frozen=True)
class Instruction:
    address: int
    is_predicated: bool
    opcode: str
    operands: str

    def is_a(self, name: str, *modifiers: str) -> bool:
        own_name, *own_modifiers = self.opcode.split(".")
        return own_name == name and all(modifier in own_modifiers for modifier in modifiers)

    def branch_target(self) -> int | None:
        # On sm_80, a long loop is left by a CALL that never returns.
        jumps = self.is_a("BRA") or self.is_a("CALL", "REL")
        return int(self.operands.split()[-1], 16) if jumps else None

    def falls_through(self) -> bool:
        leaves = self.is_a("BRA") or self.is_a("EXIT") or self.is_a("RET")
        return not leaves or self.is_predicated or "," in self.operands

    def registers(self) -> list[int]:
        """Those that it names, the destination first."""
        return [int(number) for number in REGISTER.findall(self.operands)]


Code = Sequence[Instruction]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    arch: int
    code: Code


def read_kernels(listing: str) -> Iterator[Kernel]:
    arch = 0
    for part in re.split(r"^\s*(?=code for sm_|Function : )", listing, flags=re.MULTILINE):
        if match := re.match(r"code for sm_(\d+)", part):
            arch = int(match[1])
        elif match := re.match(r"Function : (.+)", part):
            code = [
                Instruction(int(address, 16), bool(predicate), opcode, operands)
                for address, predicate, opcode, operands in INSTRUCTION.findall(part)
            ]
            yield Kernel(match[1], arch, code)


def count(code: Code, name: str, *modifiers: str) -> int:
    return sum(instruction.is_a(name, *modifiers) for instruction in code)


def main_part(code: Code) -> Code:
    """Behind the last EXIT lie subroutines, and a copy of each shuffle for diverged warps."""
    last_exit = max(own.address for own in code if own.is_a("EXIT"))
    return [own for own in code if own.address <= last_exit]


def subroutine_calls(code: Code) -> int:
    main = main_part(code)
    calls = (own.branch_target() for own in main if own.is_a("CALL"))
    return sum(target is None or target > main[-1].address for target in calls)


def innermost_loops(code: Code) -> list[Code]:
    """Each has every instruction on any way round it, so its length bounds one iteration's."""
    sources: defaultdict[int, list[int]] = defaultdict(list)
    for instruction, following in itertools.pairwise(code):
        if instruction.falls_through():
            sources[following.address].append(instruction.address)
    branches = [(own.address, to) for own in code if (to := own.branch_target()) is not None]
    for address, target in branches:
        sources[target].append(address)

    bodies: defaultdict[int, set[int]] = defaultdict(set)
    for address, head in branches:
        body, waiting = {head}, [address]
        while waiting:
            if (current := waiting.pop()) not in body:
                body.add(current)
                waiting += sources[current]
        # A jump back that can be reached without passing its target closes no loop.
        if head < address and code[0].address not in body:
            bodies[head] |= body
    return [
        [instruction for instruction in code if instruction.address in body]
        for body in bodies.values()
        if not any(other < body for other in bodies.values())
    ]


def vector_loads_in_flight(loop: Code) -> int:
    """How many 16-byte global loads a loop issues before it first waits for one of them."""
    pending: set[int] = set()
    for instruction in loop:
        registers = instruction.registers()
        if pending.intersection(registers):
            break
        if instruction.is_a("LDG", "128"):
            pending.update(range(registers[0], registers[0] + 4))
    return len(pending) // 4
