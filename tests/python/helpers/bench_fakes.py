"""Contestants with known behaviour. The benchmark's workers import this module too."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from deformkit._cli.bench.case import OURS, Case, Contestant

SCRATCH_MIB = 48


def doubles(case, tensors, settings):
    return lambda: 2 * tensors["input"]


def sleeps(case, tensors, settings):
    return lambda: time.sleep(0.004) or 2 * tensors["input"]


def has_wrong_gradient(case, tensors, settings):
    return lambda: tensors["input"] + tensors["input"].detach()


def triples_unless_in_float64(case, tensors, settings):
    return lambda: (2 if tensors["input"].dtype == torch.float64 else 3) * tensors["input"]


def gives_nan(case, tensors, settings):
    return lambda: tensors["input"] * torch.nan


def uses_scratch(case, tensors, settings):
    floats = SCRATCH_MIB * 2**18 if case.batch > 1 else 1

    def call():
        scratch = torch.ones(floats)
        return scratch[0].item() * 2 * tensors["input"]

    return call


def dies_forward_and_raises_backward(case, tensors, settings):
    print("noise on the standard output", flush=True)
    if tensors["input"].requires_grad:
        raise NotImplementedError("no backward\nand a second line")
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Doubling(Case):
    ours: Callable = doubles

    def describe(self):
        return "doubling"

    def contestants(self):
        return [
            Contestant(OURS, self.ours),
            Contestant("sleepy", sleeps),
            Contestant("wrong", has_wrong_gradient),
            Contestant("nan", gives_nan),
            Contestant("hungry", uses_scratch),
            Contestant("fragile", dies_forward_and_raises_backward, modules=("torch",)),
            Contestant("absent", doubles, modules=("a_module_that_nobody_has",)),
        ]

    def draw(self, settings, seeded):
        return {"input": torch.linspace(1, 2, 256 * self.batch).view(self.batch, 256)}

    def miniature(self):
        return replace(self, batch=1)
