"""The predictors that mmcv and BasicSR add to their layers. Each is mixed in before the layer."""

from typing import Any

from torch import Tensor

from deformkit.compat._conv_call import split_prediction
from deformkit.compat._conv_layer import ConvLayer
from deformkit.layers.projections import zero_


class OffsetPack(ConvLayer):
    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._predictor(2)
        self.init_offset()

    def init_offset(self) -> None:
        zero_(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self._convolve(x, self.conv_offset(x))  # type: ignore[operator]
        return output


class ModulatedPack(ConvLayer):
    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._predictor(3)
        self.init_weights()

    def init_weights(self) -> None:
        self._draw_parameters()
        # The layer's constructor calls this too, before the predictor exists.
        if hasattr(self, "conv_offset"):
            zero_(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = split_prediction(self.conv_offset(x))
        output: Tensor = self._convolve(x, offset, mask)  # type: ignore[operator]
        return output
