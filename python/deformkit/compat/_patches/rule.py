"""How a project's file describes one of its modules."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Form(NamedTuple):
    """One meaning that a plain-PyTorch function may have.

    Forks change layouts and keep names, so a function is switched only if it agrees with `ours` on
    the argument lists from `examples`. `ours` may return NotImplemented to leave a call to it.
    """

    ours: Function
    examples: Callable[[], Sequence[Sequence[Any]]]


@dataclasses.dataclass(frozen=True)
class Rule:
    """Our functions have their originals' parameters, and may add optional ones at the end."""

    # Plain-PyTorch functions, as "name" or "Class.method", and the forms that each may have.
    functions: Mapping[str, Sequence[Form]] = dataclasses.field(default_factory=dict)
    # Whether traces and exports record our operator in those. Their own code suits more converters.
    exports_ours: bool = False
    # Autograd functions, and what takes the place of each one's `apply`.
    applies: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    # Whether those may have a forward pass on any device, though a backward pass on CUDA alone.
    infers_anywhere: bool = False
    # An extension's functions. Its stand-in has these alone.
    kernels: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    # An extension, perhaps relative to the module, whose stand-in only this module may see.
    borrows: str | None = None
    # Names that the module gives to dummies if it is imported without its extension.
    dummies: Sequence[str] = ()
    # Whether a package in an extension's place is the project's own, and no namesake.
    is_own_package: Callable[[ModuleType], bool] = lambda _: False
    # Whether unrelated modules match the table's entry too, so that finding nothing is no news.
    is_shared_name: bool = False
    # What no field above can say. It is given the module's `Changes`.
    also: Callable[[Any], None] | None = None
