"""Checkpoints that each format's own library wrote. The `writers` extra installs those."""

import copy
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from anodize.llm import ExportedModel, export_model, source
from anodize.llm.checkpoints.adapters import Adapter
from tests.llm.models import logits_of, save, tiny_model
from tests.llm.test_gguf import EXPERTS, SIZES, model_with_gains
from tests.llm.test_imports import TOKENS, check, method, write, write_layers, write_mxfp4_experts
from tests.support import relative_error

pytestmark = pytest.mark.slow

MLX_MODELS = {
    "llama": {},
    "gpt2": {"n_ctx": 64},
    "gemma3_text": {"num_hidden_layers": 6, "layer_types": None},
    "mixtral": {**EXPERTS, "head_dim": 16},
    "gpt_oss": {**EXPERTS, "sliding_window": 6},
    "qwen3_5_text": {
        **SIZES,
        "num_hidden_layers": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def save_for_mlx(model, folder):
    """mlx-lm reads checkpoints in the form that models are published in."""
    if model.config.model_type == "gpt_oss":
        write_mxfp4_experts(model, folder)
    elif model.config.model_type == "gpt2":
        write(model, folder, model.transformer.state_dict(), {})
    else:
        save(model, folder)
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or {}
    config |= {"rope_theta": rope.get("full_attention", rope).get("rope_theta")}
    if rope.get("rope_type") == "yarn":
        config["rope_scaling"] = rope
    if config["model_type"] == "qwen3_5_text":
        config = {"model_type": "qwen3_5", "text_config": config}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def mlx_logits(folder, **options):
    import mlx.core
    import mlx_lm

    model, _ = mlx_lm.load(str(folder), **options)
    return torch.from_numpy(np.array(model(mlx.core.array([TOKENS]))[0])).double()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {"q_group_size": 32}) for name in MLX_MODELS),
        *(("llama", {"q_group_size": 32, "q_bits": bits}) for bits in (2, 3, 5, 6, 8)),
        *(("llama", {"q_mode": mode}) for mode in ("mxfp4", "nvfp4", "mxfp8")),
        ("llama", {"q_group_size": 32, "quant_predicate": "mixed_3_6"}),
        ("mixtral", {"q_mode": "mxfp4"}),
        ("qwen3_5_text", {"quantize": False}),
    ],
    ids=str,
)
def test_mlx_lm(architecture, options, tmp_path):
    mlx_lm = pytest.importorskip("mlx_lm")
    model = model_with_gains(architecture, **MLX_MODELS[architecture])
    folder = str(tmp_path / "mlx")
    mlx_lm.convert(save_for_mlx(model, tmp_path / "float"), folder, **{"quantize": True} | options)
    # mlx-lm rounds YaRN's ends and some of FP4's products in its own way.
    tolerance = 2e-2 if architecture == "gpt_oss" or "q_mode" in options else 1e-4
    assert (
        relative_error(logits_of(source.load_model(folder), TOKENS), mlx_logits(folder)) < tolerance
    )


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx_lms_adapters(kind, tmp_path):
    mlx_lm = pytest.importorskip("mlx_lm")
    import mlx.core
    import mlx.utils
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model = tiny_model()
    folder = save_for_mlx(model, tmp_path / "float")
    theirs, _ = mlx_lm.load(folder)
    theirs.freeze()
    keys = ["self_attn.q_proj", "mlp.down_proj", "model.embed_tokens"]
    parameters = {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(theirs, 1, parameters, use_dora=kind == "dora")
    trained = mlx.utils.tree_flatten(theirs.trainable_parameters())
    trained = {name: x + mlx.core.random.normal(x.shape) / 20 for name, x in trained}
    mlx.core.save_safetensors(str(tmp_path / "adapters.safetensors"), trained)
    settings = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    Adapter.read(str(tmp_path)).merge(model, torch.float32)
    expected = mlx_logits(folder, adapter_path=str(tmp_path))
    assert relative_error(logits_of(model, TOKENS), expected) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "alpha_pattern": {"q_proj": 3}}),
        ("llama", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
        ("qwen3", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "q_norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
    ],
    ids=str,
)
def test_pefts_adapters(architecture, options, tmp_path, monkeypatch):
    # PEFT imports GPTQModel if it finds it, which would patch transformers for every later test.
    monkeypatch.setitem(sys.modules, "gptqmodel", None)
    peft = pytest.importorskip("peft")
    model = tiny_model(architecture)
    theirs = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, **options)).eval()
    for parameter in theirs.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 20
    theirs.save_pretrained(tmp_path)
    Adapter.read(str(tmp_path)).merge(model, torch.float32)
    assert relative_error(logits_of(model, TOKENS), logits_of(theirs, TOKENS)) < 1e-4


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "NVFP4A16", "MXFP4A16", "FP8"])
def test_compressed_tensors(scheme, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny_model(hidden_size=128, intermediate_size=256)
    expected = copy.deepcopy(model)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        kind, overall = layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.copy_(generate_gparam(*layer.weight.aminmax()))
        ends = layer.weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)
        scales, zeros = calculate_qparams(*ends, kind, overall)
        layer.weight_scale.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zeros)
        rounded = quantization.fake_quantize(
            layer.weight, scales, zeros, kind, global_scale=overall
        )
        expected.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save(model, tmp_path))
    check(tmp_path, expected, scheme != "FP8", tolerance=2e-2 if scheme == "FP8" else 1e-4)


@pytest.mark.parametrize(
    ("packing", "is_symmetric"), [("auto_gptq", True), ("auto_gptq", False), ("auto_awq", False)]
)
def test_gptq_and_awq_from_auto_round(packing, is_symmetric, tmp_path):
    auto_round = pytest.importorskip("auto_round")
    folder = save(tiny_model(intermediate_size=128), tmp_path / "float")
    options = {"iters": 0, "disable_opt_rtn": True, "group_size": 32, "sym": is_symmetric}
    quantizer = auto_round.AutoRound(str(folder), scheme="W4A16", device_map="cpu", **options)
    rounded, _ = quantizer.quantize()
    expected = tiny_model(intermediate_size=128)
    expected.load_state_dict(rounded.state_dict(), strict=False)
    quantizer.save_quantized(str(tmp_path / "packed"), format=packing)
    (config,) = (tmp_path / "packed").rglob("config.json")
    check(config.parent, expected, tolerance=3e-2)  # it keeps its own copy in bfloat16


# In a process of its own, since importing it patches transformers and safetensors.
GPTQMODEL = """
import json, sys, torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

source, packed, logits, bits, tokens = sys.argv[1:]
settings = {"group_size": 32, "desc_act": True, "sym": False, "offload_to_disk": False}
model = GPTQModel.load(source, QuantizeConfig(bits=int(bits), device="cpu", **settings))
texts = torch.randint(200, (8, 60)).tolist()
model.quantize([{"input_ids": text, "attention_mask": [1] * 60} for text in texts])
model.save(packed)
theirs = GPTQModel.load(packed, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
torch.save(theirs(torch.tensor([json.loads(tokens)])).logits[0], logits)
"""


@pytest.mark.parametrize("bits", [3, 4])
def test_act_order_from_gptqmodel(bits, tmp_path):
    if not importlib.util.find_spec("gptqmodel"):
        pytest.skip("gptqmodel is not installed")
    folder, packed = save(tiny_model(intermediate_size=128), tmp_path / "float"), tmp_path / "gptq"
    arguments = map(str, (folder, packed, tmp_path / "logits.pt", bits, TOKENS))
    # Its default number of workers is too few for itself on two cores.
    settings = {"GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run(
        [sys.executable, "-c", GPTQMODEL, *arguments],
        cwd=tmp_path,
        env=os.environ | settings,
        check=True,
    )
    expected = torch.load(tmp_path / "logits.pt")
    assert source.load_model(str(packed)).model.layers[0].mlp.up_proj.weight.codes.order is not None
    (file,) = export_model(packed, tmp_path / "m.pte")
    assert relative_error(ExportedModel(file).next_logits(TOKENS), expected[-1]) < 1e-2


@pytest.mark.parametrize("is_nested", [False, True])
def test_bitsandbytes(is_nested, tmp_path):
    functional = pytest.importorskip("bitsandbytes").functional

    def nf4(weight):
        codes, state = functional.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=is_nested
        )
        weight.copy_(functional.dequantize_4bit(codes, state))
        return {"weight": codes} | {f"weight.{k}": x for k, x in state.as_dict(packed=True).items()}

    model = tiny_model()
    write_layers(model, tmp_path, nf4, method("bitsandbytes", bnb_4bit_quant_type="nf4"))
    check(tmp_path, model, is_packed=False, tolerance=2e-2)  # it is expanded to bfloat16
