"""The examples run from any folder, and do what they say.

conv/test_conv_pytorch.py runs train_distributed.py.
"""

import re
import subprocess
import sys

import pytest

from support import ROOT

EXAMPLES = ROOT / "examples"


def output_of(example, folder, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_demo_runs(tmp_path):
    assert "Saved the views" in output_of("align_views.py", tmp_path, "--steps", "2")
    assert (tmp_path / "demo.png").stat().st_size > 100_000


@pytest.mark.large
def test_the_demo_aligns_views_that_a_plain_convolution_cannot(tmp_path):
    printed = output_of("align_views.py", tmp_path, "--steps", "100")
    deformable, plain = map(float, re.search(r"^ +100 +(\S+) +(\S+)$", printed, re.M).groups())
    assert deformable < plain / 2


def test_conversion_keeps_the_accuracy_and_fine_tuning_raises_it(tmp_path):
    printed = output_of("finetune_digits.py", tmp_path, "--epochs", "1", "--picture", "layer.png")
    trained, converted, _, tuned = map(float, re.findall(r"([\d.]+)% +[\d,]+ parameters", printed))
    assert converted == pytest.approx(trained, abs=0.2)
    assert tuned > converted
    assert (tmp_path / "layer.png").exists()
