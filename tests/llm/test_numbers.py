"""Models that compute in types that Metal lacks."""

import pytest
import torch
from torch import nn

from anodize.explain import explain
from anodize.llm import Decoder, InputError, checks
from anodize.llm.lowering import lower as lower_methods
from anodize.llm.numbers import metal_numbers
from anodize.partitioner import AnodizePartitioner
from tests.llm.architectures import tiny_random_model
from tests.llm.models import some_tokens, tiny_model
from tests.llm.test_decoder import PIECES, worst_error
from tests.support import lower


class Rounding(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        with metal_numbers(self):
            return x.to(self.dtype).float()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_gpu_rounds_to_an_8_bit_float_as_pytorch_does(dtype):
    halves = torch.arange(-(2**15), 2**15, 4).short().view(torch.float16).float()
    x = torch.cat([halves, halves.nextafter(2 * halves), halves.nextafter(0 * halves)])
    loaded = lower(torch.export.export(Rounding(dtype), (x,)))
    torch.testing.assert_close(loaded(x), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["deepseek_v2", "ergo", "kolibri1_1"])
def test_a_decoder_gives_the_logits_of_the_models_own_types(kind):
    decoder = Decoder(tiny_random_model(kind), context=40, chunk=8)
    assert worst_error(decoder, some_tokens(40)) < 1e-5


@pytest.mark.slow
def test_a_dense_llama_4_runs_with_its_complex_rope_in_an_epilogue():
    sizes = {"intermediate_size_mlp": 96, "num_key_value_heads": 2, "head_dim": 32}
    model = tiny_model("llama4_text", moe_layers=[], use_qk_norm=False, **sizes)
    loaded = lower(Decoder(model, context=40, chunk=max(PIECES)).export())
    loaded.model = model
    assert worst_error(loaded, some_tokens(40)) < 1e-4
    assert len(loaded.explain().program) <= 2 * 5 + 2


def test_other_complex_arithmetic_is_refused_by_name():
    with metal_numbers(nn.Identity()), pytest.raises(InputError, match="exp to complex numbers"):
        torch.exp(torch.view_as_complex(torch.ones(3, 2)))


def test_a_context_whose_angles_need_float64_is_refused():
    model, tokens = tiny_random_model("ergo"), torch.tensor([[5, 6]])
    checks._check_last_positions(model, tokens, 2**17)
    with pytest.raises(InputError, match="positions need float64"):
        checks._check_last_positions(model, tokens, 2**26)


def test_an_operator_that_stays_outside_does_not_cost_a_model_its_other_rare_ones():
    class Partly(nn.Module):
        def forward(self, x):
            return x.copysign(x.double().cos().float())

    program = torch.export.export(Partly(), (torch.ones(4),))
    explanation = explain(
        lower_methods({"forward": program}, AnodizePartitioner()).to_executorch().buffer
    )
    assert explanation.outside
    assert [dispatch.label for dispatch in explanation.program] == ["copysign"]
