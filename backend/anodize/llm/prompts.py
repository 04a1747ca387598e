"""From messages to token ids, so that only the template and the model write control tokens.

A chat is rendered twice: as it is, and with each character that can open a control token replaced
by a stand-in wherever it comes from a user. If the two agree on their control tokens, the first is
tokenized, exactly as transformers would. Otherwise the second is, by a copy of the tokenizer that
turns the stand-ins back after it has looked for control tokens.

transformers' own `sanitize_control_tokens` would also defuse the marks in the model's replies, and
misses a control token that arises when a template joins or edits texts.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jinja2
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from anodize.errors import InputError, blaming_input
from anodize.llm.images import IMAGES, ImageText, images_in

Message = dict[str, Any]
# In a message of the model's: the control tokens that it spelled out in ordinary tokens.
QUOTED = "quoted"
# Digits pass unchanged through a template's `trim`, `upper` and `tojson`.
_STAND_IN = "7305918264037461{:07d}"


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The special tokens, and the other added tokens that the template writes or looks for."""
    listed = tokenizer.chat_control_tokens
    template_text = "\0".join(_template_texts(tokenizer)) if listed is None else ""

    def is_mark(text: str) -> bool:
        if listed is not None:
            return text in listed
        # Words and runs of spaces are added to vocabularies too, and templates contain both.
        word = text.replace("▁", " ").strip()
        return bool(word) and not word.isalnum() and text in template_text

    return {
        token.content: id
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.special or is_mark(token.content)
    }


def _template_texts(tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """The templates' literals, and sample chats for the marks that they build from a role."""
    templates = tokenizer.chat_template or {}
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        # A broken template is reported when it is used, which `raw` never does.
        with suppress(jinja2.TemplateError):
            parts = jinja2.Environment().lex(template)
            yield from (text for _, kind, text in parts if kind in ("data", "string"))
        for roles in ("user", "system user", "user assistant user", "user assistant tool"):
            chat = [{"role": role, "content": "a"} for role in roles.split()]
            with suppress(Exception):
                yield tokenizer.apply_chat_template(
                    chat, chat_template=template, add_generation_prompt=True, tokenize=False
                )


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, images: ImageText | None = None) -> None:
        self._tokenizer = tokenizer
        self.images = images
        self._ids = control_tokens(tokenizer)
        # Ordinary text gives the unknown token too.
        self.control_ids = frozenset(self._ids.values()) - {tokenizer.unk_token_id}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._longest = max(map(len, self._ids), default=0)
        self._stand_ins = {ord(text[0]): _STAND_IN.format(ord(text[0])) for text in self._ids}

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """With no chat template, the messages are joined into one text to be continued."""
        text = self.render(messages, tools, arguments)
        if self.images:
            shown = images_in(messages)
            text = self.images.expand(text, shown)
            # Nothing but an image may stand for one, even in the model's own replies.
            marks = [self.images.placeholder, self.images.token]
            messages = [
                {**m, QUOTED: [*m.get(QUOTED, ()), *marks]} if m["role"] == "assistant" else m
                for m in messages
            ]
        adds_special = not self._tokenizer.chat_template
        tokens = self._tokenizer(text, add_special_tokens=adds_special).input_ids

        # Arguments can be documents. Those that stand for the template or its marks stay real.
        variables = {
            name: value
            if name == "chat_template" or name.endswith("_token")
            else self._escape(value)
            for name, value in (arguments or {}).items()
        }
        escaped = self.render(
            list(map(self._escape_message, messages)), self._escape(tools), variables
        )
        if self.images and shown:
            if escaped.count(self.images.placeholder) != len(shown):
                raise InputError("the model's chat template does not show each image once")
            escaped = self.images.expand(escaped, shown)
        allowed = Counter(self._ids[mark] for mark in self._pattern.findall(escaped))
        allowed.update(self._tokenizer("", add_special_tokens=adds_special).input_ids)
        surplus = Counter(id for id in tokens if id in self.control_ids) - allowed
        # A template may act on a mark in a user's text without writing it.
        from_users = [{**m, IMAGES: None} for m in messages if m["role"] != "assistant"]
        if surplus or self._pattern.search(json.dumps(from_users, ensure_ascii=False)):
            return self._encode_escaped(escaped, adds_special)
        return tokens

    def spelled_marks(self, text: str, new: int) -> list[str]:
        """The control tokens in `text`, if all but its last `new` characters were seen before."""
        return self._pattern.findall(text, max(0, len(text) - new - self._longest))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        arguments: Mapping[str, Any] | None,
    ) -> str:
        if not self._tokenizer.chat_template:
            return self.joined(messages)
        if self.images:
            messages = [self.images.for_template(message) for message in messages]
        with blaming_input("the model's chat template failed"):
            options = {"add_generation_prompt": True, **(arguments or {})}
            return self._tokenizer.apply_chat_template(
                list(messages), tools=tools or None, tokenize=False, **options
            )

    def joined(self, messages: Sequence[Message]) -> str:
        """With no template."""
        mark = self.images.placeholder if self.images else ""
        return "".join(mark * len(m.get(IMAGES, ())) + m["content"] for m in messages)

    def _escape_message(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return {**self._escape(message), "role": message["role"]}
        content = message.get("content")
        for mark in message.get(QUOTED, ()):
            content = content and content.replace(mark, self._escape(mark))
        return {**self._escape(message), "role": "assistant", "content": content}

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.translate(self._stand_ins)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value

    def _encode_escaped(self, text: str, adds_special: bool) -> list[int]:
        encoding = self._unescaping.encode(text, add_special_tokens=adds_special)
        tokens = []
        for id, piece, (start, end) in zip(
            encoding.ids, encoding.tokens, encoding.offsets, strict=True
        ):
            mark = piece.strip()
            if id in self.control_ids and end > start and mark not in text[start:end]:
                # The vocabulary put a control token together again from its characters.
                tokens += [
                    token.id for part in mark for token in self._unescaping.model.tokenize(part)
                ]
            else:
                tokens.append(id)
        return tokens

    @functools.cached_property
    def _unescaping(self) -> Tokenizer:
        definition = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in definition["added_tokens"]:
            token["normalized"] &= token["content"] not in self._ids
        steps = [
            {"type": "Replace", "pattern": {"String": stand_in}, "content": chr(code)}
            for code, stand_in in self._stand_ins.items()
        ]
        steps += [definition["normalizer"]] if definition["normalizer"] else []
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        definition["truncation"] = definition["padding"] = None
        return Tokenizer.from_str(json.dumps(definition))
