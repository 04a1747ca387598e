"""One layer of each kind, with random weights, at the widths of a family's small model."""

import pytest
import torch
import transformers

from anodize.explain import explain
from anodize.llm import ExportedModel, Quantization, export_model, quantize
from anodize.pte import read_method
from tests.llm.models import VOCABULARY, logits_of, some_tokens, tiny_tokenizer
from tests.support import relative_error

pytestmark = pytest.mark.slow


def widths(hidden, intermediate, heads, key_heads, head):
    names = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    return dict(zip(names.split(), (hidden, intermediate, heads, key_heads, head), strict=True))


_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_SHARING = {
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 16384,
}
# What is not given here is the configuration's default. Mixtures have fewer experts.
FAMILIES = {
    "qwen3_5_text": {**widths(1024, 3584, 8, 2, 256), **_LINEAR, "linear_num_value_heads": 16},
    "lfm2": {**widths(1024, 6656, 16, 8, 64), "layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {**widths(768, 2048, 12, 4, 64), **_LINEAR, "num_local_experts": 0}
    | {"shared_intermediate_size": 2048, "mamba_n_heads": 48, "mamba_d_state": 128},
    "falcon_h1": {**widths(1024, 2048, 8, 2, 64), "num_hidden_layers": 1, "mamba_d_ssm": 1536}
    | {"mamba_n_heads": 24, "mamba_d_state": 128},
    "nemotron_h": {**widths(3136, 12544, 40, 8, 128), "mamba_num_heads": 96, "mamba_head_dim": 80}
    | {"layers_block_type": ["linear_attention", "full_attention"]},
    "gemma3n_text": {**widths(2048, 8192, 8, 2, 256), **_SHARING}
    | {"activation_sparsity_pattern": [0.95, 0.0, 0.0]},
    "gemma4_text": {**widths(1536, 6144, 8, 1, 256), **_SHARING, "global_head_dim": 512},
    "gpt_oss": {"num_hidden_layers": 1, "num_local_experts": 5},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_four_bits_in_float16_match_on_apples_tiles(kind, tmp_path):
    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, **FAMILIES[kind]}
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    if kind.startswith("gemma"):
        # These leave the scores' scale to the query norm. With a gain of one, softmax is so sharp
        # that PyTorch's own float16 is up to 2% off.
        for name, gain in model.named_parameters():
            if name.endswith("q_norm.weight"):
                gain.data *= len(gain) ** -0.5
    quantize(model, tiny_tokenizer(), Quantization(bits=4, calibrated=False))
    (path,) = export_model(model, tmp_path / "m.pte", tokenizer=tiny_tokenizer(), target="apple")

    explanation = explain(path.read_bytes(), position=1000)
    assert (explanation.partitions, explanation.outside, explanation.slow) == (1, [], [])
    if "hidden_size_per_layer_input" in settings:
        # Per-layer embeddings have 7.9 MB here, of which a token reads one row.
        moved = sum(each.bytes for each in explanation.program if "attention" not in each.label)
        assert moved < explanation.weight_bytes - 5e6
        (program,) = read_method(path.read_bytes(), "forward").partitions
        assert sum(blob.length for blob in program.blobs if blob.isSparse) > 5e6

    exported, tokens = ExportedModel(path, context=256), some_tokens(35)
    expected = logits_of(model.float(), tokens)
    for length in (33, 34, 35):
        assert relative_error(exported.next_logits(tokens[:length]), expected[length - 1]) < 1e-2
