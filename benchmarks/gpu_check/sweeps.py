"""What is timed on the GPU, and which routes can serve it."""

import re
from dataclasses import dataclass, replace

import deformkit
from benchmarks.layers import CASES, miniature
from benchmarks.runner import Setup, applied
from deformkit._cli.bench.cases import Case, ConvCase
from deformkit._cli.bench.catalogue import DEFAULT_GROUPS

ROUTES = ("columns", "direct", "fused")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "TF32": "float32", "fp32": "float32"}

# Layers on both sides of where one route should give way to another. Only the routes race on them.
BORDERS = "borders"
_BORDER_LAYERS = (
    *(
        ConvCase(f"{inputs}to{outputs}-{size}x{size}", BORDERS, 1, inputs, outputs, (size, size))
        for inputs, outputs in ((64, 64), (128, 128), (512, 128))
        for size in (32, 64, 96, 128)
    ),
    *(
        ConvCase(f"groups-of-{width}", BORDERS, 8, 128, 128, (56, 56), groups=128 // width)
        for width in (2, 4, 8)
    ),
    ConvCase("3to3", BORDERS, 8, 3, 3, (256, 256)),
    ConvCase("3to16", BORDERS, 8, 3, 16, (224, 224)),
)


@dataclass(frozen=True)
class Sweep:
    """Some cases under one setting."""

    subject: str
    precision: str
    cases: tuple[Case, ...]
    channels_last: bool = False
    device: str = "cuda"

    @property
    def title(self) -> str:
        return ", ".join([self.subject, self.precision, *["channels-last"] * self.channels_last])

    @property
    def setup(self) -> Setup:
        dtype, tf32 = _DTYPES[self.precision], self.precision == "TF32"
        return Setup(self.device, dtype, threads=1, channels_last=self.channels_last, tf32=tf32)

    def rehearsal(self) -> "Sweep":
        return replace(self, cases=(miniature(self.cases[0]),), device="cpu")


def layers(precision: str, batch: int, *, channels_last: bool = False) -> Sweep:
    """The layers of published networks. One whose own batch is larger keeps that."""
    cases = (replace(c, batch=max(c.batch, batch)) for c in CASES if c.group in DEFAULT_GROUPS)
    return Sweep(f"batch {batch}", precision, tuple(cases), channels_last)


def gathers(precision: str) -> Sweep:
    cases = (case for case in CASES if case.group in ("aggregation", "attention"))
    return Sweep("aggregation and attention", precision, tuple(cases))


# These give the goals' means.
FIRST = (*(layers(precision, 8) for precision in ("bf16", "TF32", "fp32")), gathers("bf16"))
MORE = (
    Sweep(BORDERS, "bf16", _BORDER_LAYERS),
    layers("bf16", 2),
    layers("bf16", 8, channels_last=True),
    gathers("fp32"),
    layers("fp16", 8),
    *(layers(precision, 2) for precision in ("TF32", "fp32")),
    layers("TF32", 8, channels_last=True),
    Sweep(BORDERS, "fp32", _BORDER_LAYERS[-5:]),
    Sweep("1D and 3D", "bf16", tuple(case for case in CASES if case.group == "1d-3d")),
)


def plans(case: Case, setup: Setup) -> dict[str, str]:
    """What `explain` says: under "" of the planner's choice, and of each route that has a rival."""
    if not isinstance(case, ConvCase):
        return {"": ""}
    input, offset, weight, bias, mask = case.tensors(setup).values()

    def explained(route: str) -> str:
        with applied(replace(setup, route=route)):
            return deformkit.explain(
                input, offset, weight, bias, case.stride, case.padding, 1, mask
            )

    found = {route: explained(route) for route in ("", *ROUTES)}
    if setup.device == "cpu":
        return found  # A rehearsal goes through the motions of them all.
    serving = [route for route in ROUTES if route in routes_in(found[route])]
    if not serving:
        raise RuntimeError(f"No route serves {case.name}: {found['']}")
    return {route: found[route] for route in ["", *serving * (len(serving) > 1)]}


def routes_in(plan: str) -> list[str]:
    """The forward pass's route, and the backward pass's."""
    return re.findall(r"^\s*(?:forward|backward): (\w+) route", plan, re.MULTILINE)
