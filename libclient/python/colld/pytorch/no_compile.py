"""Keeps torch.compile out of the backend."""

import inspect
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """Makes a class's public methods run as they are written, as those of a C++ backend do.

    Under a compiled function, Dynamo traces every Python frame, even one that C++ has called.
    """
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not member.__name__.startswith("_"):
            setattr(cls, name, torch.compiler.disable(member))
    return cls
