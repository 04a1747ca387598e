"""A conversation's messages, and the prompt that they make."""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any

from transformers.utils import get_json_schema

from anodize.errors import InputError, blaming_input
from anodize.llm.exported import LONGEST_TOKEN, ExportedModel
from anodize.llm.images import IMAGES, Image, images_in
from anodize.llm.prompts import Message

Tool = Mapping[str, Any] | Callable[..., Any]
_NEVER_FORGOTTEN = ("system", "developer")


def checked(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """A copy that the caller cannot change, and that can be saved."""
    with blaming_input("the messages are not plain data"):
        given = list(messages)
        if any(isinstance(m, dict) and isinstance(m.get("content"), list) for m in given):
            raise InputError('a message\'s content must be a string, with images under "images"')
        plain = [{**m, IMAGES: None} if isinstance(m, dict) else m for m in given]
        copies = json.loads(json.dumps(plain))
    for message, original in zip(copies, given, strict=True):
        if not isinstance(message, dict) or not str(message.get("role", "")).isidentifier():
            raise InputError(f"a message needs a role, such as 'user': {message!r:.60} has none")
        if message.get("content") is None and message.get("tool_calls"):
            message["content"] = ""
        if not isinstance(message.get("content"), str):
            raise InputError(f"a message's content must be a string, unlike in {message!r:.60}")
        message[IMAGES] = original.get(IMAGES)
    read_images(copies)
    return copies


def read_images(messages: list[Message]) -> None:
    """Puts pixels in place of each path, array or image of Pillow's."""
    for message in messages:
        images = message.get(IMAGES)
        if not isinstance(images, list | tuple | None):
            raise InputError("a message's images must be a list")
        if not images:
            message.pop(IMAGES, None)
        elif (role := message["role"]) != "user":
            raise InputError(f"only a user's message can have images, not the {role}'s")
        else:
            message[IMAGES] = list(map(Image.of, images))


def to_note(messages: list[Message]) -> bytes:
    """What a saved conversation holds beside its cache."""
    return json.dumps({"messages": messages}, default=Image.to_json).encode()


def from_note(note: bytes) -> list[Message]:
    messages = json.loads(note)["messages"]
    for message in messages:
        message[IMAGES] = list(map(Image.from_json, message.get(IMAGES) or ()))
    return checked(messages)


def count_old_turns(messages: list[Message]) -> int:
    """A turn starts at a user's message. The latest one is not counted."""
    return max(sum(message["role"] == "user" for message in messages) - 1, 0)


def without_turns(messages: list[Message], turns: int) -> list[Message]:
    """Without that many of the oldest turns. The system prompt stays."""
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"]
    start = starts[turns] if turns else 0
    return [m for m in messages[:start] if m["role"] in _NEVER_FORGOTTEN] + messages[start:]


class Prompter:
    """Turns messages into a prompt."""

    def __init__(
        self, model: ExportedModel, raw: bool, tools: Iterable[Tool], arguments: Mapping[str, Any]
    ) -> None:
        self._model = model
        self._raw = raw
        self._arguments = dict(arguments)
        self.is_continuation = raw or not model.tokenizer.chat_template
        with blaming_input("cannot describe a tool"):
            self.tools = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
            if not all(tool.get("function", tool).get("name") for tool in self.tools):
                raise InputError("each tool needs a name")

    def check_template_shows(self, given: list[Message]) -> None:
        """A template leaves out, in silence, whatever it was not written for."""
        if images_in(given):
            self._model.check_takes_images()
        question = [{"role": "user", "content": "?"}]

        def text(messages: list[Message], tools: Any) -> str:
            return self._model.prompts.render(messages, tools, self._arguments)

        if self.tools and (self._raw or text(question, self.tools) == text(question, None)):
            raise InputError("tools need a chat template that shows them to the model")
        stand_in = [{"role": "system", "content": "!"}]
        system = any(message["role"] == "system" for message in given)
        if system and not self._raw and text(stand_in + question, None) == text(question, None):
            raise InputError("this model's chat template has no place for a system prompt")

    def encode_fitting(self, messages: list[Message]) -> list[int]:
        characters = sum(len(message["content"]) for message in messages)
        if characters > self._model.context * LONGEST_TOKEN:
            raise InputError(
                f"the prompt has {characters:,} characters, far more than the context of "
                f"{self._model.context} tokens can hold"
            )
        self._model.check_fits(tokens := self.encode(messages))
        return tokens

    def encode(self, messages: list[Message], opens_reply: bool = True) -> list[int]:
        text = "".join(message["content"] for message in messages)
        with blaming_input("cannot encode the prompt"):
            # The tokenizer's own complaint about bytes that are not UTF-8 does not say so.
            text.encode()
            if self._raw:
                prompts = self._model.prompts
                if prompts.images:
                    text = prompts.images.expand(prompts.joined(messages), images_in(messages))
                return self._model.tokenizer(text).input_ids
            arguments = {**self._arguments, "add_generation_prompt": opens_reply}
            return self._model.prompts.encode(messages, self.tools, arguments)

    def end_of_messages(self, messages: list[Message], prompt: list[int]) -> int:
        """What follows opens the reply, and a template may write that differently next time."""
        pairs = zip(prompt, self.encode(messages, opens_reply=False), strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
