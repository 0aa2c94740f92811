"""What the operators' ONNX forms need to know about the export in progress."""

import torch
import torch.onnx

from deformkit._runtime.checks import fail
from deformkit._runtime.internals import assume_constant_result, requested_opset
from deformkit._torch_version import DYNAMO_ONNX, OPSET_20, STAND_IN_TENSORS, require


@assume_constant_result
def is_exporting_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def is_retracing_for_onnx(tensor: torch.Tensor) -> bool:
    """Whether the torch.export-based exporter is at work. The older one runs on real tensors."""
    return isinstance(tensor, STAND_IN_TENSORS) and is_exporting_onnx()


def require_opset(op: str, node: str, least: int) -> None:
    """Without this check the exporter writes a file that no runtime loads."""
    opset = requested_opset()
    if opset is not None and opset < least:
        if least > 19:
            require(OPSET_20 if least == 20 else DYNAMO_ONNX)
        fail(
            op,
            f"ONNX has {node} from opset {least} on, but this export is for opset {opset}. "
            f"Pass opset_version={least} or later to torch.onnx.export.",
        )
