"""Whole graphs from ExecuTorch's `export_llm`, with its operators for recurrences and experts."""

import json

import pytest
import torch
from executorch.examples.models.llama import export_llama_lib, llama_transformer, model_args
from executorch.examples.models.llama.source_transformation import moe
from executorch.extension.llm.export.config.llm_config import LlmConfig

from anodize import AnodizePartitioner
from tests.operators.test_llama_experts import blobs
from tests.support import Loaded, relative_error

pytestmark = pytest.mark.slow

SLOTS, VOCABULARY = 16, 50
_SIZES = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 96}
LAYERS = {
    "gated_delta_rule": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "use_q_gate": True,
    },
    "quantized_moe_ffn": {
        "moe": True,
        "num_experts": 6,
        "moe_shared_expert_hidden_dim": 32,
        "moe_score_func": "sigmoid",
        "moe_use_expert_bias": True,
    },
}


def prepared(operator, is_dynamic, folder):
    """What `export_llm` has just before it lowers."""
    settings = {**_SIZES, "vocab_size": VOCABULARY, **LAYERS[operator]}
    weights = llama_transformer.construct_transformer(model_args.ModelArgs(**settings)).state_dict()
    weights = {name: x / 8 + torch.randn_like(x) / 8 for name, x in weights.items()}
    torch.save({name: x for name, x in weights.items() if "_state" not in name}, folder / "m.pth")
    (folder / "params.json").write_text(json.dumps(settings))
    config = LlmConfig()
    config.base.checkpoint, config.base.params = str(folder / "m.pth"), str(folder / "params.json")
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.model.enable_dynamic_shape = is_dynamic
    config.model.use_moe_quantized_op = operator == "quantized_moe_ffn"
    config.export.max_seq_length = config.export.max_context_length = SLOTS
    return export_llama_lib._prepare_for_llama_export(config).export()


@pytest.mark.parametrize(
    ("operator", "is_dynamic"),
    [("gated_delta_rule", False), ("gated_delta_rule", True), ("quantized_moe_ffn", True)],
)
def test_a_graph_is_one_partition_and_matches_executorch(
    operator, is_dynamic, tmp_path, monkeypatch
):
    monkeypatch.setattr(moe, "_torchao_pack_int4_weight", lambda w, _: blobs(*w.shape, 4)[0])
    builder = prepared(operator, is_dynamic, tmp_path)
    assert f"llama.{operator}" in builder.pre_autograd_graph_module.code
    builder.to_edge_transform_and_lower([AnodizePartitioner(strict=True, target="apple")])
    loaded = Loaded(builder.to_executorch().export_program.buffer)
    explanation = loaded.explain()
    assert (explanation.partitions, explanation.outside, explanation.slow) == (1, [], [])

    pieces = [(0, 10), (10, 11), (11, 16)] if is_dynamic else [(n, n + 1) for n in range(5)]
    for tokens in torch.randint(VOCABULARY, (2, 1, SLOTS)):
        for start, end in pieces:
            inputs = tokens[:, start:end].clone(), torch.tensor([start])
            with torch.no_grad():
                expected = builder.model(inputs[0], {"input_pos": inputs[1]})
            assert relative_error(loaded(*inputs), expected) < 1e-4
