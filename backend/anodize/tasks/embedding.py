"""Exports a sentence embedding model as `forward(tokens, lengths) -> a vector for each text`."""

from dataclasses import dataclass

import torch
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from tokenizers import normalizers
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from anodize.errors import InputError, explaining
from anodize.llm import source
from anodize.llm.engine import Task
from anodize.llm.export import tag_weights
from anodize.llm.quantization import quantize
from anodize.llm.weights import cast_parameters
from anodize.tasks import sentence_modules
from anodize.tasks.encoders import Mixed, measure_scales
from anodize.tasks.job import UNVERIFIED, Job
from anodize.tasks.passages import passages

_LONGEST_DEFAULT = 8192
_MOST_TEXTS = 32  # in one call
# Of one head's attention in a call. A tensor of them all must stay under 2**31 elements.
_MOST_SCORES = 2**26
_PASSAGES = 64
_PASSAGE_LENGTHS = (4, 96)


class SentenceEncoder(nn.Module):
    """Row i of `tokens` has `lengths[i]` tokens, and then any valid ids as padding."""

    def __init__(self, model: PreTrainedModel, head: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.head = head

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        states = self.model(input_ids=tokens, attention_mask=mask.long())[0]
        return self.head(states, lengths)


def lower(job: Job) -> EdgeProgramManager:
    modules = sentence_modules.read(job.name)
    tokenizer = _tokenizer(job.name, modules.lowercases)
    job.config.use_cache = False
    loader = AutoModelForTextEncoding if job.config.is_encoder_decoder else AutoModel
    model = job.load(loader, optional=("pooler.",))
    context = _context(job, model, modules.max_tokens or tokenizer.model_max_length)
    if hasattr(model, "pooler"):
        model.pooler = None
    if len(tokenizer) > (known := len(model.get_input_embeddings().weight)):
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {known}")

    encoder = SentenceEncoder(model, modules.head)
    opening, closing = _special_tokens(tokenizer)
    if context <= len(opening + closing):
        raise InputError(f"a context of {context} leaves no room beside the special tokens")
    workload = _Sentences(encoder, tokenizer, context)
    with explaining(f"{type(model).__name__} cannot be exported"):
        sample = workload.passages(None)[-8:]
        scales = measure_scales(encoder, job.dtype, *_inputs(sample))
    if job.quantization:
        quantize(
            model,
            tokenizer,
            job.quantization,
            dtype=job.dtype,
            progress=job.progress,
            workload=workload,
        )
    cast_parameters(encoder, job.dtype)

    job.progress("Tracing", 0, None)
    texts = Dim("texts", min=1, max=min(max(_MOST_SCORES // context**2, 2), _MOST_TEXTS))
    sizes = ({0: texts, 1: Dim("tokens", min=1, max=context)}, {0: texts})
    example = torch.zeros(2, min(context, 3), dtype=torch.int64), torch.tensor([2, 1])
    with explaining(f"{type(model).__name__} cannot be exported"), torch.no_grad():
        mixed = Mixed(encoder, job.dtype, scales)
        traced = torch.export.export(mixed, example, dynamic_shapes=(sizes,))
    if job.separate_weights:
        tag_weights(traced)

    job.progress("Compiling", 0, None)
    prompts = {"prompts": modules.prompts, "default_prompt_name": modules.default_prompt}
    constants = job.constants(Task.EMBEDDING, tokenizer, prompts, {})
    constants |= {"get_vocab_size": known, "get_closing_tokens": len(closing)}
    return to_edge_transform_and_lower(
        traced, partitioner=[job.partitioner], constant_methods=constants, compile_config=UNVERIFIED
    )


def _tokenizer(name: str, lowercases: bool) -> Tokenizer:
    tokenizer = source.load_tokenizer(name)
    backend = tokenizer.backend_tokenizer
    # Some files ask for a fixed length, which the library overrides in each call.
    backend.no_padding()
    backend.no_truncation()
    if lowercases:
        steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
    return tokenizer


def _context(job: Job, model: PreTrainedModel, own: int) -> int:
    limit = source.position_limit(job.config) or own
    # RoBERTa and its kin keep a position for padding, and count from the one after it.
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limit = table.num_embeddings - table.padding_idx - 1
    if job.context is None:
        return min(own, limit, _LONGEST_DEFAULT)
    if job.context > limit:
        raise InputError(f"a context of {job.context} is more than the model's {limit} positions")
    return job.context


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before a text, and after it."""
    encoding = tokenizer.backend_tokenizer.encode("a")
    text = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]


def _inputs(passages: Tensor) -> tuple[Tensor, Tensor]:
    return passages.clamp(min=0), (passages >= 0).sum(1)


@dataclass
class _Sentences:
    """The quantizer's workload. Passages have many lengths, and are padded with -1."""

    encoder: SentenceEncoder
    tokenizer: Tokenizer
    context: int
    # With the tokenizer, a file is then about a fifth of float32's size.
    bits_per_weight = 6.5

    def passages(self, text: str | None) -> Tensor:
        opening, closing = _special_tokens(self.tokenizer)
        shortest, longest = _PASSAGE_LENGTHS
        room = min(longest, self.context - len(opening + closing))
        lengths = shortest * (longest / shortest) ** torch.linspace(0, 1, _PASSAGES)
        texts = passages(self.tokenizer, text, lengths.long().clamp(max=room).tolist())
        rows = [torch.tensor(opening + tokens + closing) for tokens in texts]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)

    def loss(self, passage: Tensor) -> Tensor:
        """Along a random direction, a change's expected square is twice the cosine it loses."""
        (vector,) = functional.normalize(self.encoder(*_inputs(passage[passage >= 0][None])))
        generator = torch.Generator().manual_seed(int(passage.sum()) % 2**32)
        return vector @ torch.randn(len(vector), generator=generator)

    def run(self, passages: Tensor) -> None:
        self.encoder(*_inputs(passages))
