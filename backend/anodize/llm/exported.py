"""An exported language model, loaded into the generation engine."""

import functools
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from anodize.errors import InputError, blaming_input
from anodize.llm import engine
from anodize.llm.description import Description
from anodize.llm.image_tokens import NO_IMAGES
from anodize.llm.images import Image, ImageSource, ImageText
from anodize.llm.prompts import PromptEncoder
from anodize.llm.schemas import SchemaCompiler
from anodize.pte import check_is_program

# More characters than any token stands for. It bounds the text worth tokenizing, which is slow.
LONGEST_TOKEN = 256


class ExportedModel:
    """A file that `export_model` wrote. Any number of conversations can share it.

    Each has a cache for `context` tokens, by default as many as the file was exported with.
    """

    def __init__(self, path: str | Path, context: int | None = None) -> None:
        self.path = Path(path)
        check_is_program(self.path)
        self.engine = engine.Model(self.path, context)
        self.context = self.engine.context
        self.chunk = self.engine.chunk
        self.end_tokens = set(self.engine.end_tokens)
        with blaming_input(f"{path} is damaged"):
            self.description = Description.read(self.engine.bytes_of)
            self.tokenizer = self.description.tokenizer()
            images = self.description.tokenizer_config.get("images")
            if images:
                images = ImageText(self.engine.bytes_of("get_image_rule"), **images)
            self.prompts = PromptEncoder(self.tokenizer, images)

    def next_logits(self, tokens: Sequence[int], images: Sequence[ImageSource] = ()) -> Tensor:
        """The float32 logits of the token that follows `tokens`, which is the whole text so far.

        What the text shares with the last one is not computed again. `tokens` holds the image
        token once for each token of `images`, as transformers' `input_ids` does.
        """
        self.check_fits(tokens)
        if len(images):
            self.check_takes_images()
        self._session.show(list(map(Image.of, images)))
        return self._session.logits(tokens)

    def check_takes_images(self) -> None:
        if not self.prompts.images:
            cause = self.description.tokenizer_config.get(NO_IMAGES)
            why = (
                f"it was exported without its encoder, because {cause}"
                if cause
                else "it has no image encoder"
            )
            raise InputError(f"{self.path} takes no images: {why}")

    def check_fits(self, tokens: Sequence[int]) -> None:
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) > self.context:
            chosen = "loaded" if self.context < self.engine.max_context else "exported"
            raise InputError(
                f"the prompt has {len(tokens)} tokens, more than the context of {self.context} "
                f"that {self.path} was {chosen} with"
            )

    @functools.cached_property
    def schemas(self) -> SchemaCompiler:
        return SchemaCompiler(self.tokenizer, self.engine.vocabulary, self.end_tokens)

    @functools.cached_property
    def _session(self) -> engine.Session:
        return engine.Session(self.engine)
