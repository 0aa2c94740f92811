"""The tools that judge and describe the CUDA kernels."""

import runpy

import pytest

from support import ROOT

TOOLS = ROOT / "tools"
PTXAS_REPORT = """
ptxas info    : Compiling entry function '_ZN9deformkit4cuda{entry}EEvT_l' for 'sm_90'
ptxas info    : Function properties for it
    {stack} bytes stack frame, {spills} bytes spill stores, {spills} bytes spill loads
ptxas info    : Used {registers} registers, used 1 barriers
"""


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"registers": 129}, "129 registers do not fit 2 x 256 threads"),
        ({"stack": 8, "spills": 16}, "spills 16 bytes and has a stack of 8"),
        ({"stack": 32}, "spills 0 bytes and has a stack of 32"),
        ({"entry": "5plain"}, "has no launch bounds: launch it through kernel_entry"),
    ],
)
def test_the_ptxas_check_finds_each_fault(change, fault):
    good = {"entry": "12kernel_entryI1KLi256ELi2E", "stack": 0, "spills": 0, "registers": 128}
    read_kernels = runpy.run_path(TOOLS / "check_ptxas.py")["read_kernels"]
    first, second = read_kernels(PTXAS_REPORT.format(**good) + PTXAS_REPORT.format(**good | change))
    assert (first.faults(), second.faults()) == ([], [fault] if fault else [])


def listing(name, *instructions):
    lines = [f"  /*{16 * place:04x}*/  {text} ;" for place, text in enumerate(instructions)]
    return "\n".join(["  code for sm_90", f"  Function : {name}", *lines, ""])


PLANAR_FLOAT = "IfNS0_10KernelFormILi2EiEE"
KERNELS = [
    *(f"{name}{PLANAR_FLOAT}" for name in ("SampleColumns", "GatherForward", "GatherBackward")),
    *(f"Scalar{job}{PLANAR_FLOAT}" for job in ("Forward", "DataGradient", "WeightGradient")),
    *(f"ConvBackward{PLANAR_FLOAT}{source}Source" for source in ("Column", "Depthwise")),
    *("DepthwiseForward", "DepthwiseWeightGradient", "FusedForward"),
]


def sampler_code(*extra, batches=1, names=KERNELS):
    """A loop that loads 12 corners in so many batches and writes three vectors, in an outer one."""
    body = []
    for first in range(0, 12, 12 // batches):
        registers = range(8 + 4 * first, 8 + 4 * (first + 12 // batches), 4)
        body += [f"@P0 LDG.E.128.CONSTANT R{number}, [R2.64]" for number in registers]
        body += [f"FFMA R4, R5, R{number + 3}, R4" for number in registers]
    body += ["STG.E.128 [R2.64], R4"] * 3
    code = ["MOV R0, RZ", "MOV R1, RZ", *body, *extra, "@P1 BRA 0x20", "@P2 BRA 0x10", "EXIT"]
    return "".join(listing(name, *code) for name in names)


@pytest.mark.parametrize(
    ("code", "row", "cell"),
    [
        (sampler_code(), "16 bytes written, fp32", "9.3"),
        (sampler_code(*["NOP"] * 185), "16 bytes written, fp32", "71 FAILS"),
        (sampler_code(), "before the first is used", "12"),
        (sampler_code(batches=3), "before the first is used", "4 FAILS"),
        (sampler_code(), "divisions and spills", "0"),
        (
            sampler_code("LD.E R0, [R2.64]", "MUFU.RCP R0, R0", "STL [R1], R0"),
            "divisions and spills",
            "3 FAILS",
        ),
        (sampler_code("@P3 CALL.REL.NOINC 0x1f0"), "divisions and spills", "0"),
        (sampler_code("CALL.REL.NOINC 0x400"), "divisions and spills", "1 FAILS"),
        (
            sampler_code(names=KERNELS[1:]),
            "divisions and spills",
            "a kernel is not in the build FAILS",
        ),
        (sampler_code(), "locate a sample, convolution", "a kernel has no loop with STS.128 FAILS"),
    ],
    ids=range(10),
)
def test_the_machine_code_check_counts_a_loop(monkeypatch, code, row, cell):
    monkeypatch.syspath_prepend(TOOLS)
    lines, _ = runpy.run_path(TOOLS / "check_gpu_code.py")["report"](code)
    assert next(line for line in lines if row in line).endswith(f"| {cell} |")
