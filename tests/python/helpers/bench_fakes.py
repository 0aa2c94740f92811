"""Contestants with known behaviour. The benchmark's workers import this module too."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.contestants import Contestant
from deformkit._cli.bench.cases import Case

SCRATCH_MIB = 48


def doubles(case, tensors):
    return lambda: 2 * tensors["input"]


def has_wrong_gradient(case, tensors):
    return lambda: tensors["input"] + tensors["input"].detach()


def triples_unless_in_float64(case, tensors):
    return lambda: (2 if tensors["input"].dtype == torch.float64 else 3) * tensors["input"]


def gives_nan(case, tensors):
    return lambda: tensors["input"] * torch.nan


def uses_scratch(case, tensors):
    floats = SCRATCH_MIB * 2**18 if case.batch > 1 else 1

    def call():
        scratch = torch.ones(floats)
        return scratch[0].item() * 2 * tensors["input"]

    return call


def dies_forward_and_raises_backward(case, tensors):
    print("noise on the standard output", flush=True)
    if tensors["input"].requires_grad:
        raise NotImplementedError("no backward\nand a second line")
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Doubling(Case):
    prepare: Callable = doubles

    def describe(self):
        return "doubling"

    def ours(self, tensors):
        return self.prepare(self, tensors)

    def draw(self, settings):
        return {"input": torch.linspace(1, 2, 256 * self.batch).view(self.batch, 256)}


RIVALS = {
    "right": Contestant("right", doubles),
    "wrong": Contestant("wrong", has_wrong_gradient),
    "nan": Contestant("nan", gives_nan),
    "hungry": Contestant("hungry", uses_scratch),
    "fragile": Contestant("fragile", dies_forward_and_raises_backward, modules=("torch",)),
}
