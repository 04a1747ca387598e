"""The gated delta rule and Mamba's scan, as one kernel."""

from dataclasses import replace

import pytest
import torch
from executorch.examples.models.llama import llama_transformer, model_args
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from torch.export import Dim

from anodize.tools.selftest_cases import recurrence
from tests.support import Function, assert_matches, delegate


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({}, "apple"),
        ({}, "cpu"),
        ({"rows": 7, "columns": 22, "decays": (1, 22)}, "apple"),
        ({"corrects": False, "rows": 64, "columns": 300}, "nvidia"),
        ({"corrects": False, "rows": 70, "columns": 3, "decays": (70, 3)}, "apple"),
    ],
    ids=["delta", "one thread", "decay by column", "scan", "decay by element"],
)
def test_any_number_of_tokens_continue_or_start_afresh(options, target):
    example = recurrence(2, **options)
    dynamic = [{0: Dim("tokens", min=1, max=9)}] * 5 + [None] * 2
    loaded = delegate(example.function, *example.inputs, dynamic=dynamic, target=target)
    for tokens, position in [(1, 5), (2, 0), (3, 1), (9, 3)]:
        case = recurrence(tokens, **options)
        case = replace(case, inputs=(*case.inputs[:-1], torch.tensor([position])))
        assert_matches(loaded(*case.inputs), case.expected(), 1e-5)
        assert_matches(case.function(*case.inputs), case.expected(), 1e-5)


def test_a_state_is_updated_in_place_and_forgets_a_nan_at_position_0():
    case = recurrence(4)
    *operands, states, _ = case.inputs

    def step(*operands, states, position):
        outputs, new = case.function(*operands, states, position)
        states.copy_(new)
        position.add_(4)
        return outputs

    model = Function(step, states=states * torch.nan, position=torch.tensor([0]))
    loaded = delegate(model, *operands)
    assert loaded.explain().arena_bytes < states[0].nbytes
    for _ in range(3):
        outputs = loaded(*operands)
        assert outputs.isfinite().all()
        assert_matches(outputs, model(*operands), 1e-5)


@pytest.mark.parametrize(("decays", "results"), [((), (0, 1)), ((12,), (0, 1)), ((), (1,))])
def test_executorchs_operator(decays, results):
    def function(*operands):
        both = torch.ops.llama.gated_delta_rule(*operands)
        return [both[number] for number in results]

    each = (2, 3, 5)
    query, key = torch.randn(2, 6, 5, 12), torch.randn(*each, 12) / 4
    gates = torch.rand(*each, *decays), torch.rand(each)
    inputs = query, key, torch.randn(*each, 10), *gates, torch.randn(2, 3, 12, 10)
    assert_matches(delegate(function, *inputs)(*inputs), function(*inputs), 1e-5)


@pytest.mark.parametrize("factors", [(), (10,)], ids=["one factor", "one for each row"])
def test_a_state_that_is_scaled_first_is_copied_only_if_the_factor_varies(factors):
    def step(factor, *operands, state):
        outputs, new = torch.ops.llama.gated_delta_rule(*operands, state * (factor + 1))
        state.copy_(new)
        return outputs

    each, model = (1, 3, 2), Function(step, state=torch.randn(1, 3, 12, 10))
    vectors = (torch.randn(*each, size) / 4 for size in (12, 12, 10))
    inputs = torch.rand(factors), *vectors, torch.rand(each), torch.rand(each)
    loaded = delegate(model, *inputs)
    assert bool(loaded.explain().slow) == bool(factors)
    for _ in range(2):
        assert_matches(loaded(*inputs), model(*inputs), 1e-5)


@pytest.mark.parametrize("reader", ["the factor", "an output"])
def test_a_scaled_state_is_not_replaced_while_it_is_still_read(reader):
    def step(*operands, state):
        scaled = state * (state[0, 0, 0, 0].tanh() if reader == "the factor" else 0.5)
        outputs, new = torch.ops.llama.gated_delta_rule(*operands, scaled)
        state.copy_(new)
        return outputs if reader == "the factor" else (outputs, scaled)

    each, model = (1, 3, 2), Function(step, state=torch.randn(1, 3, 12, 10))
    vectors = (torch.randn(*each, size) / 4 for size in (12, 12, 10))
    inputs = *vectors, torch.rand(each), torch.rand(each)
    loaded = delegate(model, *inputs)
    for _ in range(2):
        assert_matches(loaded(*inputs), model(*inputs), 1e-5)


def test_executorchs_qwen3_5_is_one_partition():
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "multiple_of": 16, "vocab_size": 50}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    options = model_args.ModelArgs(
        **sizes,
        **heads,
        linear_value_head_dim=8,
        layer_types=["linear_attention", "full_attention"],
        max_seq_len=16,
        max_context_len=16,
        use_kv_cache=True,
        enable_dynamic_shape=True,
    )
    model = llama_transformer.construct_transformer(options).eval().requires_grad_(False)
    stepping = Function(lambda tokens, position: model(tokens, {"input_pos": position}))
    stepping.model, tokens = model, torch.randint(50, (1, 12))
    dynamic = [{1: Dim("length", min=1, max=15)}, None]
    loaded = delegate(stepping, tokens[:, :3].clone(), torch.tensor([0]), dynamic=dynamic)
    for start, end in [(0, 7), (7, 8), (8, 12), (0, 2)]:
        inputs = tokens[:, start:end].clone(), torch.tensor([start])
        assert_matches(loaded(*inputs), stepping(*inputs), 1e-4)
