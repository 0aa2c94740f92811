"""The tools that judge and describe the CUDA kernels."""

import runpy

import pytest

from deformkit._cli.bench.conv import ConvCase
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


def test_traffic_of_a_layer_that_is_easy_to_count():
    tool = runpy.run_path(TOOLS / "cuda_traffic.py")
    layer = ConvCase("name", "group", 4, 8, 256, (5, 5))
    input, output, offset_and_mask, weight, buffer = 1600, 51200, 5400, 36864, 14400
    arguments = input + output + offset_and_mask + weight
    plan = {"direct": 0, "columns": 128, "segment": 8, "pass_images": 2, "workspace": 7}
    plan |= {"packed_input": input // 2, "packed_weight": weight}
    plan |= {"packed_grad_output": 0, "input_sums": 0, "weight_sums": 0}

    columns, fused = tool["column_buffer_cost"](layer), tool["fused_cost"](layer, plan, plan)
    assert columns.forward_bytes == arguments + 2 * buffer
    # The packed input is written and read. The packed weight is written, and read in two passes.
    assert fused.forward_bytes == arguments + 2 * input + 3 * weight
    assert (columns.positions, fused.positions) == (900 * 8, 900 * 2)
    assert fused.blend_flops == 2 * columns.blend_flops
