"""The pictures hold the right numbers in the right places."""

import numpy as np
import pytest
import torch
from matplotlib import pyplot

from deformkit import sampling_points, viz


@pytest.fixture(autouse=True)
def headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def test_points_are_drawn_as_x_and_y_over_the_stretched_image():
    offset = torch.zeros(1, 4, 4, 5, requires_grad=True) + torch.tensor([0.5, 0, 0, 0]).view(
        4, 1, 1
    )
    points = sampling_points(offset, (1, 2))
    ax = viz.plot_sampling_points(torch.randn(3, 8, 12), points, [(1, 3), (0, 0)], scale=2)
    assert ax.collections[0].get_offsets().tolist() == [[3, 1.5], [4, 1]]
    assert len(ax.collections) == 2
    assert list(ax.images[0].get_extent()) == [-0.5, 5.5, 3.5, -0.5]


@pytest.mark.parametrize(
    "image", [None, torch.ones(6, 9, dtype=torch.uint8), torch.randn(1, 5, 3, 3)]
)
def test_arrows_are_the_mean_of_the_taps(image):
    offset = torch.tensor([1.0, -2, 3, -4]).view(4, 1, 1).expand(4, 6, 9).bfloat16()
    _, given = pyplot.subplots()
    assert viz.plot_offsets(offset, image, ax=given) is given
    (arrows,) = given.collections
    assert set(arrows.U) == {-3} and set(arrows.V) == {2}
    assert (arrows.X.max(), arrows.Y.max()) == (8, 5)
    assert given.yaxis_inverted() and arrows.angles == "xy"


def test_masks_are_laid_out_as_the_kernel():
    mask = torch.arange(12.0).view(12, 1, 1).expand(12, 2, 4)
    mosaic = viz.plot_mask(mask, (2, 3)).images[0].get_array()
    assert np.array_equal(mosaic, np.kron([[3, 4, 5], [6, 7, 8]], np.ones((2, 4))))


def test_runaway_offsets_can_be_drawn():
    offset = torch.zeros(2, 3, 3)
    offset[0, 0] = torch.tensor([torch.nan, torch.inf, 1e4])
    ax = viz.plot_offsets(offset)
    ax.figure.canvas.draw()
    assert ax.get_ylim() == (2.5, -0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: viz.plot_offsets(torch.zeros(2, 18, 4, 4)), r"offset\[0\]"),
        (lambda: viz.plot_offsets(torch.zeros(27, 4, 4)), "Split the mask off"),
        (lambda: viz.plot_offsets(np.zeros((2, 4, 4))), "must be a tensor"),
        (lambda: viz.plot_mask(torch.zeros(8, 4, 4), 3), "needs 9"),
        (
            lambda: viz.plot_sampling_points(
                torch.zeros(4, 4), torch.zeros(1, 9, 4, 4, 2), [(4, 0)]
            ),
            "4x4 output",
        ),
        (
            lambda: viz.plot_sampling_points(torch.zeros(4, 4), torch.zeros(1, 9, 4, 4, 2), (1, 1)),
            "a list of",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not pyplot.get_fignums()
