"""The examples run from any folder, and do what they say.

conv/test_conv_pytorch.py runs train_distributed.py.
"""

import re
import subprocess
import sys

import pytest
import torch
from matplotlib import pyplot

from support import ROOT

EXAMPLES = ROOT / "examples"


def output_of(example, folder, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_demo_runs(tmp_path):
    # The longer side is scaled to a fixed size, so a flat photograph is a small one.
    pyplot.imsave(tmp_path / "flat.png", torch.rand(40, 200, 3).numpy())
    assert "Saved the views" in output_of("align_views.py", tmp_path, "flat.png", "--steps", "2")
    assert (tmp_path / "demo.png").stat().st_size > 100_000


def test_fine_tuning_runs(tmp_path):
    options = ("--epochs", "1", "--digits", "100", "--picture", "layer.png")
    assert output_of("finetune_digits.py", tmp_path, *options).count("parameters") == 4
    assert (tmp_path / "layer.png").exists()


@pytest.mark.large
def test_the_demo_aligns_views_that_a_plain_convolution_cannot(tmp_path):
    printed = output_of("align_views.py", tmp_path, "--steps", "100")
    deformable, plain = map(float, re.search(r"^ +100 +(\S+) +(\S+)$", printed, re.M).groups())
    assert deformable < plain / 2


@pytest.mark.large
def test_conversion_keeps_the_accuracy_and_fine_tuning_raises_it(tmp_path):
    printed = output_of("finetune_digits.py", tmp_path, "--epochs", "1")
    trained, converted, _, tuned = map(float, re.findall(r"([\d.]+)% +[\d,]+ parameters", printed))
    assert converted == pytest.approx(trained, abs=0.2)
    assert tuned > converted
