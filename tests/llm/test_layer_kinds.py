"""What each kind of layer costs for one token, and that it works with every option of an export."""

import functools

import pytest
import torch
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

from anodize.explain import explain
from anodize.llm import (
    Conversation,
    Decoder,
    ExportedModel,
    Quantization,
    export_model,
    quantize,
)
from anodize.llm.evaluation import evaluate
from anodize.llm.source import load_tokenizer
from tests.llm.architectures import tiny_random_model
from tests.llm.models import TEXT, VOCABULARY, logits_of, save, some_tokens, tiny_tokenizer
from tests.support import lower, relative_error

# The dispatches of the first layer's mixer, and of the first block of experts.
KINDS = {
    "qwen3_5_moe_text": (4, 5),  # the gated delta rule, and a shared expert
    "lfm2_moe": (2, 4),  # a short convolution, and a sigmoid router with a bias
    "nemotron_h": (4, 5),  # Mamba-2 with a norm of groups, and a router of groups
    "gpt_oss": (3, 4),  # sinks and a window, and experts with biases
}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def blocks_of(explanation):
    """The labels up to each sum with the residual, from the first matmul to the head."""
    blocks = [[]]
    head = max(n for n, dispatch in enumerate(explanation.program) if "matmul" in dispatch.label)
    for dispatch in explanation.program[:head]:
        if "matmul" in dispatch.label or blocks != [[]]:
            blocks[-1].append(dispatch.label)
        if "matmul" in dispatch.label and dispatch.label.endswith("+ add"):
            blocks.append([])
    return blocks


def assert_fast(explanation, expected):
    assert (explanation.partitions, explanation.outside, explanation.slow) == (1, [], [])
    blocks = blocks_of(explanation)
    experts = next(block for block in blocks if any("experts" in label for label in block))
    assert (len(blocks[0]), len(experts)) == expected, blocks


@functools.cache
def lowered(kind):
    model = tiny_random_model(kind)
    quantize(model, tiny_tokenizer(), Quantization(bits=4, calibrated=False))
    return lower(Decoder(model, context=64, chunk=32).export()).data


@pytest.mark.parametrize("kind", KINDS)
def test_the_dispatches_of_one_token(kind):
    assert_fast(explain(lowered(kind)), KINDS[kind])


def test_attention_over_a_ring_reads_only_its_window():
    def traffic(position):
        program = explain(lowered("gpt_oss"), position=position).program
        return [dispatch.bytes for dispatch in program if dispatch.label.startswith("attention")]

    (ring, whole), (later_ring, later_whole) = traffic(5), traffic(60)
    assert later_ring == ring
    assert later_whole > 3 * whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "cache_bits"),
    [
        ("qwen3_5_moe_text", Quantization(text=TEXT), 4),
        ("lfm2_moe", Quantization(bits=3, calibrated=False), 4),
        ("nemotron_h", Quantization(text=TEXT), 8),
        ("gpt_oss", Quantization(bits=6, text=TEXT), 4),
        ("gemma3n_text", Quantization(bits=8, calibrated=False), 8),
        ("gemma4_text", Quantization(text=TEXT), 4),
    ],
)
def test_an_export_with_every_option(kind, settings, cache_bits, tmp_path):
    model = tiny_random_model(kind, **GEMMA_EXPERTS if kind == "gemma4_text" else {}).bfloat16()
    # ExecuTorch's runner cannot hand Python a part of a character.
    texts = tiny_tokenizer().batch_decode([[token] for token in range(VOCABULARY)])
    is_odd = torch.tensor([not (text.isascii() and text.strip().isalpha()) for text in texts])
    model.get_output_embeddings().weight[is_odd] /= 8
    folder = save(model, tmp_path / "source")
    tokenizer = load_tokenizer(str(folder))
    tokenizer.save_pretrained(folder)
    # In float16, a rounding can move a key by a whole step of four bits.
    dtype, tolerance = (torch.float32, 1e-3) if cache_bits == 4 else (torch.float16, 0.03)
    quantize(model, tokenizer, settings, dtype=dtype)
    options = {"context": 40, "chunk": 8, "cache_bits": cache_bits, "separate_weights": True}
    path, weights = export_model(
        model, tmp_path / "m.pte", tokenizer=tokenizer, dtype=dtype, **options
    )

    file, tokens = ExportedModel(path), some_tokens(20)
    expected = logits_of(model.float(), tokens)
    if cache_bits == 4:  # which moves a random model's logits too far to tell a fault
        eager = Decoder(model, 40, len(tokens), cache_bits)
        expected = eager.logits(torch.tensor([tokens]), torch.tensor([0]), len(tokens))[0]
    for length in (19, 20):
        logits = file.next_logits(tokens[:length])[:VOCABULARY]
        assert relative_error(logits, expected[length - 1]) < tolerance
    scores = evaluate(file, TEXT, 32, str(folder))
    assert scores.perplexity == pytest.approx(scores.source_perplexity, rel=0.2)

    prompt, pieces = "The assert statement is a convenient way to", []
    runner = TextLLMRunner(str(path), str(folder / "tokenizer.json"), str(weights))
    runner.generate(
        prompt, GenerationConfig(echo=False, max_new_tokens=4, temperature=0), pieces.append
    )
    assert len(pieces) == 4
    assert "".join(pieces) == "".join(Conversation(file, raw=True).reply(prompt, 4))
    explanation = explain(path.read_bytes())
    assert (explanation.partitions, explanation.outside, explanation.slow) == (1, [], [])
    if kind in KINDS:
        # Attention takes two more to find the range of what it adds to a quantized cache.
        mixer, experts = KINDS[kind]
        assert_fast(explanation, (mixer + 2 * (kind == "gpt_oss"), experts))
