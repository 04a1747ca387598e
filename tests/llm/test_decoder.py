"""The wrapper in eager PyTorch, against transformers' own forward pass."""

import pytest
import torch

from anodize.llm import Decoder
from tests.llm.models import ARCHITECTURES, logits_of, some_tokens, tiny_model
from tests.support import relative_error

PIECES = (8, 1, 1, 8, 5, 1, 8, 2, 1)


def worst_error(decoder, tokens):
    expected = logits_of(decoder.model, tokens)
    errors = []
    position = 0
    for count in PIECES:
        piece = torch.tensor([tokens[position : position + count]])
        logits = decoder(piece, torch.tensor([position]))
        position += count
        errors.append(relative_error(logits[0], expected[position - 1]))
    return max(errors)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_text_fed_in_pieces_gives_the_logits_of_the_whole_and_can_start_again(architecture):
    decoder = Decoder(tiny_model(architecture), context=40, chunk=8)
    assert worst_error(decoder, some_tokens(40)) < 1e-5
    assert worst_error(decoder, some_tokens(40, start=100)) < 1e-5


def test_a_window_that_leaves_no_room_for_a_ring_still_limits_attention():
    decoder = Decoder(tiny_model("mistral"), context=40, chunk=40)
    assert worst_error(decoder, some_tokens(40)) < 1e-5


def test_a_sliding_layer_keeps_only_its_window_and_one_chunk():
    decoder = Decoder(tiny_model("gemma3_text"), context=64, chunk=8)
    assert [cache.shape[2] for cache in decoder.keys.buffers()] == [6 + 8 - 1, 64]


@pytest.mark.parametrize(("bits", "tolerance", "share"), [(8, 0.02, 0.32), (4, 0.25, 0.19)])
def test_a_quantized_cache_is_smaller_and_close(bits, tolerance, share):
    full, small = (Decoder(tiny_model(), 40, 8, cache_bits) for cache_bits in (None, bits))
    assert worst_error(small, some_tokens(40)) < tolerance
    sizes = [sum(buffer.nbytes for buffer in each.keys.buffers()) for each in (full, small)]
    assert sizes[1] < share * sizes[0]
