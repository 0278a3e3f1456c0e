"""Keeps torch.compile out of the backend."""

import inspect
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def _exempt(function: object) -> object:
    """torch.compiler.disable() would take microseconds in each call, and seconds to import."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)  # type: ignore[attr-defined]
    except (AttributeError, TypeError):  # These names are private, and may change.
        return torch.compiler.disable(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def never_compiled(cls: _Class) -> _Class:
    """Makes a class's public methods run as they are written, as those of a C++ backend do.

    Under a compiled function, Dynamo traces every Python frame, even one that C++ has called.
    """
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not member.__name__.startswith("_"):
            setattr(cls, name, _exempt(member))
    return cls
