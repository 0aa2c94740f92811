"""Makes the deformable layers of existing ONNX files fast, with no PyTorch."""

import onnx
import onnx_ir

from deformkit_onnx import _files, _rewrite, _sizes
from deformkit_onnx._errors import ModelError
from deformkit_onnx._sessions import library_path, register

__all__ = ["ModelError", "library_path", "optimize", "register"]


def optimize(model: onnx.ModelProto, *, shapes: _sizes.Given | None = None) -> onnx.ModelProto:
    """Returns a copy of `model` in which each deformable layer is one node.

    A layer is replaced only once it has been shown to agree with its replacement. The result runs
    in ONNX Runtime from 1.25 on, and faster after `register`.

    Args:
        model: the model, with its weights.
        shapes: for a model that claims dynamic sizes but runs only at some, a shape at which it
            does, such as `{"images": (1, 3, 800, 1333)}`.

    Raises:
        TypeError: if `model` is not a `ModelProto`.
        ModelError: if it is not a valid model, or was loaded without its external weights.

    Examples:
        >>> faster = optimize(onnx.load("model.onnx"))  # doctest: +SKIP
    """
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"optimize: model must be an onnx.ModelProto but is of type {type(model).__name__}. "
            "Read a file with onnx.load."
        )
    rewritten = _files.from_proto(model, "optimize: model")
    if external := _files.external_tensors(rewritten):
        raise ModelError(
            f"optimize: model lacks the weights that are in {external[0].location}. Load it "
            "without load_external_data=False, or use the command deformkit-onnx."
        )
    _sizes.require_fitting(rewritten, shapes or {}, "optimize: shapes")
    _rewrite.rewrite(rewritten, shapes)
    return onnx_ir.serde.serialize_model(rewritten)
