"""How a project's file describes one of its modules, and which ones the user adds."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# The dotted names of the functions and modules that the user vouches for.
trusted_names: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Rule:
    # Functions and autograd functions, as "name" or "Class.method". Each is switched if the module
    # has a checked version of it.
    names: Sequence[str] = ()
    # Whether traces and exports record our operator in place of a plain-PyTorch function, or of a
    # compiled one that has an ONNX form. The project's own code suits its own converters.
    exports_ours: bool = False
    # For an extension, what its stand-in holds.
    members: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Extensions, perhaps relative to the module, whose stand-in only this module may see, and the
    # names of their rules.
    borrows: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # A context in which the module is imported.
    importing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # What no field above can say. It is given the module's `Changes`.
    also: Callable[[Any], None] | None = None
