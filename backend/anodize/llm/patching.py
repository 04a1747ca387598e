"""Stands in for those functions of a model's code that transformers has no registry for."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


def modelling_files(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of each file that defines one of the model's modules."""
    return [vars(sys.modules[name]) for name in {type(part).__module__ for part in model.modules()}]


@contextmanager
def replacing(model: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    files = modelling_files(model)
    originals = [(file, name, file[name]) for file in files for name in functions if name in file]
    for file, name, _ in originals:
        file[name] = functions[name]
    try:
        yield
    finally:
        for file, name, original in originals:
            file[name] = original


@contextmanager
def overriding(method: str, functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module gets its function, which takes no `self`, in place of its class's method."""
    for module, function in functions.items():
        vars(module)[method] = function
    try:
        yield
    finally:
        for module in functions:
            del vars(module)[method]
