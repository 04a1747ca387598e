"""Expressions that are built only once, so that equality is identity."""

from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Calling the class twice with equal arguments gives the same object.

    Expressions share their operands, so comparing them by structure could take exponential time.
    """

    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *arguments)
        instance = _instances.get(key)
        if instance is None:
            instance = _instances[key] = super().__call__(*arguments)
        return instance
