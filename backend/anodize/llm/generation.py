"""A conversation in text, above the engine's conversation in tokens."""

import copy
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from anodize.errors import InputError, blaming_input
from anodize.llm.engine import Session, Status
from anodize.llm.exported import ExportedModel
from anodize.llm.history import (
    Prompter,
    Tool,
    checked,
    count_old_turns,
    from_note,
    read_images,
    to_note,
    without_turns,
)
from anodize.llm.images import IMAGES, ImageSource, images_in
from anodize.llm.prompts import QUOTED, Message
from anodize.llm.sampling import Sampler
from anodize.llm.schemas import Constraint
from anodize.llm.text_stream import StopStrings, TextStream
from anodize.llm.tool_calls import ToolCall, find_calls


@dataclass
class Statistics:
    """About one reply. The prompt's time includes choosing the reply's first token."""

    prompt_tokens: int = 0
    # Of the prompt's tokens, those that were already in the cache.
    reused_tokens: int = 0
    prompt_seconds: float = 0
    reply_tokens: int = 0
    # The model's passes after the prompt. With prompt lookup, one can give several tokens.
    passes: int = 0
    # From the reply's first token to its last.
    reply_seconds: float = 0
    # Why the reply was cut short, if it was.
    cut_by: str | None = None

    @property
    def tokens_per_second(self) -> float | None:
        """Of the reply after its first token."""
        is_timed = self.reply_tokens > 1 and self.reply_seconds > 0
        return (self.reply_tokens - 1) / self.reply_seconds if is_timed else None


class Conversation:
    """Turns with a model. Each conversation has its own cache, and shares the model's weights.

    With `raw`, or with a model that has no chat template, each prompt is text to be continued.
    `tools` are JSON schemas, or typed functions with docstrings. With `forget`, a full context
    drops the oldest turns. Without, it ends a reply and refuses a prompt.
    """

    def __init__(
        self,
        model: ExportedModel,
        sampler: Sampler | None = None,
        raw: bool = False,
        *,
        system: str | None = None,
        messages: Iterable[Mapping[str, Any]] = (),
        tools: Iterable[Tool] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        lookup: bool = True,
        forget: bool = False,
    ) -> None:
        self._model = model
        self._sampler = sampler or Sampler()
        self._lookup = lookup
        self._forgets = forget
        self._prompter = Prompter(model, raw, tools or (), template_arguments or {})
        opening = [] if system is None else [{"role": "system", "content": system}]
        self.messages = checked([*opening, *messages])
        self._prompter.check_template_shows(self.messages)
        self._session = Session(model.engine)
        # The messages that the engine was last given.
        self._cached: list[Message] = []
        self._cancelled = threading.Event()
        self.tool_calls: list[ToolCall] = []
        self.statistics = Statistics()

    def reply(
        self,
        prompt: str | Iterable[Mapping[str, Any]],
        max_tokens: int | None = None,
        *,
        images: Sequence[ImageSource] = (),
        stop: str | Sequence[str] = (),
        json_schema: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The model's answer to a user's text, or to further messages, piece by piece.

        `images` stand before the text. A message holds its own in a list under "images".
        However early the answer is left, `messages` holds the turn with the text given so far.
        """
        # A generator's body starts late, and would forget a cancellation that came before that.
        self._cancelled.clear()
        if not isinstance(images, list | tuple | None):
            raise InputError("`images` must be a list")
        if isinstance(prompt, str):
            is_empty = not (prompt.strip() or images)
            prompt = [] if is_empty else [{"role": "user", "content": prompt, IMAGES: images}]
        elif images:
            raise InputError('`images` goes with a text; a message holds its own under "images"')
        return self._reply(prompt, max_tokens, stop, json_schema)

    def _reply(
        self,
        prompt: Iterable[Mapping[str, Any]],
        max_tokens: int | None,
        stop: str | Sequence[str],
        json_schema: Mapping[str, Any] | None,
    ) -> Iterator[str]:
        if max_tokens is not None and max_tokens < 0:
            raise InputError(f"a reply cannot be limited to {max_tokens} tokens")
        stops = StopStrings([stop] if isinstance(stop, str) else list(stop))
        constraint = None if json_schema is None else self._model.schemas.compile(json_schema)
        messages = self._with(prompt)
        old_turns = count_old_turns(messages) if self._forgets else 0
        tokens = self._prompter.encode_fitting(without_turns(messages, old_turns))
        if old_turns:
            tokens = self._prompter.encode(messages)

        self._start(messages, tokens, old_turns, max_tokens)
        self._cached = _snapshot(messages)
        self.tool_calls = []
        statistics = self.statistics = Statistics()
        answer: Message = {"role": "assistant", "content": ""}
        # The answer without its control tokens. Any that is left was spelled in ordinary ones.
        spelled = ""

        def record(text: str) -> Iterator[str]:
            answer["content"] += text
            self._keep([*messages, answer])
            if text:
                yield text
            if self.statistics is not statistics:
                raise InputError("this reply cannot go on, since its conversation has moved on")

        context = tokens if self._prompter.is_continuation else ()
        stream = TextStream(self._model.tokenizer.backend_tokenizer, context)
        for token in self._generate(messages, max_tokens, constraint):
            text = stream.add(token)
            spelled += "\0" if token in self._model.prompts.control_ids else text
            if quoted := self._model.prompts.spelled_marks(spelled, len(text)):
                answer[QUOTED] = sorted({*answer.get(QUOTED, ()), *quoted})
            yield from record(stops.add(text))
            if stops.found:
                break
        else:
            rest = stops.add(stream.finish(was_cut=statistics.cut_by is not None))
            yield from record(rest + stops.held)
        if stops.found:
            statistics.cut_by = f"the stop string {stops.found!r}"
        if self._prompter.tools:
            self._take_calls(answer, tokens)
            self._keep([*messages, answer])

    def cancel(self) -> None:
        """Ends the running reply, even while it reads its prompt. Any thread may call this."""
        self._cancelled.set()
        self._session.cancel()

    def save(self, path: str | Path) -> None:
        """Writes the messages and the cache, so that `restore` has nothing to compute.

        If a message was deleted or changed since the latest reply, the cache is emptied first.
        """
        read_images(self.messages)
        if self.messages[: len(self._cached)] != self._cached:
            self._session, self._cached = Session(self._model.engine), []
        self._session.save(path, to_note(self.messages))

    def restore(self, path: str | Path) -> None:
        """Takes the saved messages in place of its own. Its settings stay as they are."""
        with blaming_input(f"{path} holds no messages"):
            self._keep(from_note(self._session.restore(path)))
        self.tool_calls = []
        self.statistics = Statistics()

    def _keep(self, messages: list[Message]) -> None:
        self.messages, self._cached = messages, _snapshot(messages)

    def _with(self, prompt: Iterable[Mapping[str, Any]]) -> list[Message]:
        if not (added := checked(prompt)):
            raise InputError("the prompt is empty")
        self._prompter.check_template_shows(added)
        read_images(self.messages)
        return [*self.messages, *added]

    def _start(
        self, messages: list[Message], prompt: list[int], old_turns: int, max_tokens: int | None
    ) -> None:
        # The session holds these functions, so they must not hold it, or the conversation.
        asked, session = list(messages), weakref.proxy(self._session)
        model, prompter, sampler = self._model, self._prompter, self._sampler

        def forget(turns: int) -> tuple[list[int], int]:
            tokens = prompter.encode(kept := without_turns(asked, turns))
            return tokens, prompter.end_of_messages(kept, tokens)

        @functools.cache
        def request(turns: int) -> dict[str, Any]:
            """The rules that run on the host depend on the prompt."""
            return sampler.request(model, forget(turns)[0] if turns else prompt)

        def adjust(tokens: list[int], logits: Tensor) -> None:
            request(session.counts().forgotten_turns)["adjust"](tokens, logits)

        session.show(images_in(messages))
        session.start(
            prompt,
            max_tokens=-1 if max_tokens is None else min(max_tokens, 2**31 - 1),
            lookup=self._lookup,
            checkpoint=prompter.end_of_messages(messages, prompt),
            forget=forget,
            old_turns=old_turns,
            **request(0) | {"adjust": adjust if "adjust" in request(0) else None},
        )

    def _generate(
        self, messages: list[Message], max_tokens: int | None, constraint: Constraint | None
    ) -> Iterator[int]:
        """The started reply's tokens. Turns that the engine forgets are taken out of `messages`."""
        # A save in the middle of the reply may give the conversation another session.
        session, statistics, forgotten = self._session, self.statistics, 0
        while True:
            status, token = self._next(session, constraint)
            counts = session.counts()
            for name in vars(statistics).keys() - {"cut_by"}:
                setattr(statistics, name, getattr(counts, name))
            if counts.forgotten_turns > forgotten:
                messages[:] = without_turns(messages, counts.forgotten_turns - forgotten)
                forgotten = counts.forgotten_turns
            if status != Status.OK:
                break
            yield token
        statistics.cut_by = {
            Status.TOKEN_LIMIT: f"the limit of {max_tokens} tokens",
            Status.CONTEXT_FULL: f"the context of {self._model.context} tokens",
            Status.CANCELLED: "a cancellation",
        }.get(status)

    def _next(self, session: Session, constraint: Constraint | None) -> tuple[Status, int]:
        # The engine forgets a cancellation that came before the reply started.
        if self._cancelled.is_set():
            return Status.CANCELLED, 0
        status, token = session.next(constraint.allowed() if constraint else None)
        if constraint and status == Status.OK:
            constraint.add(token)
        return status, token

    def _take_calls(self, answer: Message, prompt: list[int]) -> None:
        tokenizer, tools = self._model.tokenizer, self._prompter.tools
        prose, self.tool_calls = find_calls(
            answer["content"], tokenizer.decode(prompt), tools, tokenizer
        )
        # A template that knows nothing of calls gets them as the model wrote them.
        if self.tool_calls and "tool_calls" in tokenizer.get_chat_template(tools=tools):
            answer.update(content=prose, tool_calls=[call.in_message() for call in self.tool_calls])


def _snapshot(messages: list[Message]) -> list[Message]:
    """A deep copy that is quick enough to make at every token."""
    return [
        {key: x if isinstance(x, str) else copy.deepcopy(x) for key, x in message.items()}
        for message in messages
    ]
