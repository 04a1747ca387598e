"""What the language-model commands read and show. Only a model's text goes to standard output."""

import io
import json
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import transformers

from anodize import native
from anodize.errors import InputError, blaming_input
from anodize.llm.exported import LONGEST_TOKEN
from anodize.llm.generation import Conversation, Statistics
from anodize.llm.images import Image
from anodize.llm.progress import shown as progress  # noqa: F401

_LONGEST_SCHEMA = 10_000_000

# transformers narrates every load, and what matters in that is raised as an InputError.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def read_text(path: Path, characters: int = -1) -> str:
    """The file's text, or as much of its beginning as `characters` says."""
    try:
        with path.open("rb") as file:
            return _text(file, str(path), characters)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_schema(path: Path) -> dict[str, Any]:
    text = read_text(path, _LONGEST_SCHEMA + 1)
    if len(text) > _LONGEST_SCHEMA:
        raise InputError(f"{path} is too long for a schema: over {_LONGEST_SCHEMA:,} characters")
    with blaming_input(f"{path} is not JSON"):
        schema = json.loads(text)
    if not isinstance(schema, dict):
        raise InputError(f"{path} is not a JSON schema, which is an object")
    return schema


def read_prompt(context: int) -> str:
    if sys.stdin.isatty():
        note("Type the prompt, then Ctrl-D on a line of its own.")
    return _prompt(_bounded(sys.stdin.buffer.read, context))


def _bounded(read: Callable[[int], bytes], context: int) -> bytes:
    limit = context * LONGEST_TOKEN
    data = read(limit + 1)
    if len(data) > limit:
        raise InputError(
            f"the prompt on standard input has over {limit:,} bytes, far more than the context of "
            f"{context} tokens can hold"
        )
    return data


def _prompt(data: bytes) -> str:
    return _text(io.BytesIO(data), "standard input")


def _text(file: BinaryIO, origin: str, characters: int = -1) -> str:
    """How a file was saved must not change its tokens: its mark, line ends, accents and ending."""
    try:
        with io.TextIOWrapper(file, encoding="utf-8-sig") as reader:
            text = reader.read(characters)
    except UnicodeDecodeError as error:
        raise InputError(f"{origin} is not UTF-8 text") from error
    if "\0" in text:
        raise InputError(f"{origin} is not UTF-8 text: it holds zero bytes, as UTF-16 does")
    return unicodedata.normalize("NFC", text).rstrip()


def answer(conversation: Conversation, prompt: str, **limits: Any) -> None:
    """`limits` are the other arguments of `Conversation.reply`."""
    for text in conversation.reply(prompt, **limits):
        # UTF-8 like the input, since the locale's encoding may lack a character.
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    print(flush=True)
    note(_summary(conversation.statistics))


def chat(
    conversation: Conversation,
    opening: str | None,
    context: int,
    images: Sequence[Image] = (),
    **limits: Any,
) -> None:
    """`images` go with the first turn."""
    note("A line is a turn. /new starts a new conversation, /save FILE and /load FILE keep one.")
    note("/image FILE adds an image to the next turn. Ctrl-C stops a reply, and Ctrl-D ends.")
    waiting = list(images)

    def turn(text: str) -> None:
        shown, waiting[:] = list(waiting), []
        answer(conversation, text, images=shown, **limits)

    start = list(conversation.messages)
    if opening is not None:
        with _going_on():
            turn(opening)
    for data in _lines(context):
        with _going_on():
            line = _prompt(data).strip()
            command, _, file = line.partition(" ")
            if line == "/new":
                conversation.messages = list(start)
                waiting.clear()
            elif command == "/image":
                waiting.append(Image.of(_path(command, file.strip())))
            elif command in ("/save", "/load"):
                _save_or_load(conversation, command, file.strip())
            elif line:
                turn(line)


@contextmanager
def _going_on() -> Iterator[None]:
    """At a terminal, a turn that is stopped or refused does not end the chat."""
    try:
        yield
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        print(flush=True)
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        note(f"Error: {error}. /new starts a new conversation.")


def _path(command: str, name: str) -> Path:
    if not name:
        raise InputError(f"{command} needs the name of a file")
    with blaming_input(f"cannot use the name {name}"):
        return Path(name).expanduser()


def _save_or_load(conversation: Conversation, command: str, name: str) -> None:
    path = _path(command, name)
    with blaming_input(f"cannot use the name {name}"):
        exists = path.exists()
    if command == "/load":
        conversation.restore(path)
    elif path.suffix != ".chat" and exists:
        raise InputError(f"{name} exists, and /save replaces only files that end in .chat")
    else:
        conversation.save(path)


def _lines(context: int) -> Iterator[bytes]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := _bounded(sys.stdin.buffer.readline, context)):
            return
        yield line


def _summary(statistics: Statistics) -> str:
    reply = f"{statistics.reply_tokens} generated"
    if speed := statistics.tokens_per_second:
        reply += f" at {speed:.1f} tokens/s in {statistics.passes} passes"
    if statistics.cut_by:
        reply += f", stopped by {statistics.cut_by}"
    prompt = f"{statistics.prompt_tokens} prompt tokens in {statistics.prompt_seconds:.2f} s"
    return f"[{native.device_name()}: {prompt}; {reply}]"
