"""Turns a model's convolutions into deformable ones."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from deformkit._runtime.checks import fail
from deformkit._runtime.internals import has_hooks, is_scripted
from deformkit.layers.packed_conv import PackedDeformConv1d, PackedDeformConv2d, PackedDeformConv3d

_PACKED: dict[type, Any] = {
    nn.Conv1d: PackedDeformConv1d,
    nn.Conv2d: PackedDeformConv2d,
    nn.Conv3d: PackedDeformConv3d,
}


def _obstacle(conv: nn.Module) -> str | None:
    """Why a packed layer might compute something else than `conv` does."""
    if type(conv) not in _PACKED:
        return f"is a {type(conv).__name__}, which may compute something of its own"
    if conv.padding_mode != "zeros":
        return f"has padding_mode={conv.padding_mode!r}, and only 'zeros' is possible"
    if "forward" in vars(conv) or has_hooks(conv):
        return "has hooks or a replaced forward, which would be lost"
    return None


def _predicts_offsets(name: str) -> bool:
    """mmcv, BasicSR and dcn_v2 all name their predictors so."""
    return any(part.startswith("conv_offset") for part in name.split("."))


def _by_default(name: str, conv: Any) -> bool:
    return max(conv.kernel_size) > 1 and not _predicts_offsets(name)


def _packed(conv: nn.Module) -> nn.Module:
    layer = _PACKED[type(conv)].from_conv(conv)
    # The very same parameters, so that tied weights stay tied.
    layer.weight, layer.bias = conv.weight, conv.bias
    return layer


def _parameter_count(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _width(conv: Any) -> int:
    """A predictor's size over its convolution's is inversely proportional to this."""
    return conv.out_channels // conv.groups


def _cheaper_choice(
    convs: Sequence[tuple[str, Any]], added: Mapping[Any, int], allowance: float
) -> str:
    """Advice that keeps the widest layers whose predictors fit in the allowance."""
    for least in sorted(set(map(_width, added))):
        kept = {conv for conv in added if _width(conv) >= least}
        if sum(added[conv] for conv in kept) <= allowance:
            rule = f"max(conv.kernel_size) > 1 and conv.out_channels // conv.groups >= {least}"
            if kept != {c for _, c in convs if max(c.kernel_size) > 1 and _width(c) >= least}:
                rule = f"name in {[name for name, conv in convs if conv in kept]}"
            return f"This adds at most half: where=lambda name, conv: {rule}"
    return "Even the widest layers add more than half. Pick fewer with where=lambda name, conv: ..."


def _warn_of_growth(
    model: nn.Module, convs: Sequence[tuple[str, Any]], replacements: Mapping[Any, Any]
) -> None:
    added = {conv: _parameter_count(layer.predictor) for conv, layer in replacements.items()}
    before, growth = _parameter_count(model), sum(added.values())
    if growth > before / 2:
        warnings.warn(
            f"convert takes the model from {before:,} to {before + growth:,} parameters. An offset "
            "predictor outweighs a convolution that has few outputs to a group, such as a "
            f"depthwise one. {_cheaper_choice(convs, added, before / 2)}",
            stacklevel=3,
        )


def convert(model: nn.Module, where: Callable[[str, nn.Module], bool] | None = None) -> nn.Module:
    """Replaces a model's convolutions with packed deformable layers, in place.

    The output stays the same until training moves the offsets. Make the optimizer afterwards, as
    each new layer brings a `predictor` with parameters.

    Args:
        model: any module that is not scripted.
        where: called with the name and the module of each nn.Conv1d, nn.Conv2d and nn.Conv3d; it
            says whether to convert that one. If one that it picks cannot be converted, the call
            raises and changes nothing. The default picks every kernel larger than 1x1, apart from
            offset predictors, and warns about those that it has to leave.

    Returns:
        `model`, or its replacement if it is itself a convolution.

    Raises:
        ArgumentError: if `model` is scripted, or `where` picks what cannot be converted.

    Warns:
        UserWarning: if the predictors add more than half to the model's parameters. The message has
            a `where` that avoids that.

    Examples:
        >>> model = convert(nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 8, 1)))
        >>> [type(layer).__name__ for layer in model]
        ['PackedDeformConv2d', 'Conv2d']
    """
    op = "convert"
    if not isinstance(model, nn.Module) or is_scripted(model):
        fail(
            op, f"model must be an nn.Module that is not scripted, but is a {type(model).__name__}."
        )
    if where is not None and not callable(where):
        fail(
            op,
            f"where must be a function of a name and a module but is {where!r}. For example: "
            "lambda name, conv: name.startswith('layer4').",
        )

    # A module that the model holds in two places appears twice, and gets one replacement.
    convs: list[tuple[str, Any]] = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, tuple(_PACKED))
    ]
    chosen = {conv: name for name, conv in convs if (where or _by_default)(name, conv)}
    obstacles = {conv: obstacle for conv in chosen if (obstacle := _obstacle(conv))}
    if obstacles:
        listing = "; ".join(
            f"{chosen[conv] or 'the model'} {why}" for conv, why in obstacles.items()
        )
        if where is not None:
            fail(op, f"where picks what cannot be converted: {listing}.")
        warnings.warn(f"convert leaves these as they are: {listing}.", stacklevel=2)

    replacements = {conv: _packed(conv) for conv in chosen if conv not in obstacles}
    _warn_of_growth(model, convs, replacements)
    for name, conv in convs:
        if name and conv in replacements:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, replacements[conv])
    return replacements.get(model, model)
