"""How long steps report themselves, without knowing whether anyone is watching."""

from collections.abc import Callable

# Called with the name of a step, the work done and its total, which is None when it is unknown.
Progress = Callable[[str, int, int | None], None]


def silent(step: str, done: int, total: int | None) -> None:
    pass
