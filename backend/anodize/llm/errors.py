"""The one error that the language-model tools raise for input they cannot use."""


class InputError(ValueError):
    """A model, file, option or prompt cannot be used. The message is complete for a user."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose later lines are advice for its own developers."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
