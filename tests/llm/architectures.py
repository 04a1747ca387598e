"""A tiny random model of every causal architecture that the installed transformers has."""

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from anodize.llm import multimodal
from tests.llm.models import VOCABULARY

# Every length at which a layer changes its behaviour is inside the context.
CONTEXT = 40

# What each setting becomes, under all the names that configurations have for it.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    96: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_inner
        dim_ff intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size feed_forward_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim
        input_embedding_size output_embedding_size lru_width max_position_embeddings n_positions
        n_ctx max_seq_len max_target_positions original_max_position_embeddings context_length
        adapter_in_dim adapter_out_dim adapter_output_size adapter_input_size
        base_channels hidden_size_global encoder_hash_byte_group_vocab
        attention_hidden_size ple_embed_dim ngram_vocab_size_base""",
    CONTEXT: "index_topk indexer_budget",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size shared_experts_intermediate_size
        hidden_size_per_layer_input q_lora_rank kv_lora_rank o_lora_rank router_hidden_size
        projector_input_dim projector_output_dim out_hidden_size
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim
        mamba_headdim mamba_d_state ssm_state_size state_size hc_lowrank index_head_dim
        indexer_head_dim pronunciation_embed_dim shape_embed_dim""",
    16: """head_dim kv_channels d_head dim_head swa_head_dim qk_nope_head_dim qk_rope_head_dim
        v_head_dim query_pre_attn_scalar rel_extent log_scaling_n_floor
        keep_window_size""",
    8: "rotary_dim laurel_rank adapter_rank chunk_size mamba_chunk_size",
    6: """sliding_window sliding_window_size attention_chunk_size attention_window_size window_size
        local_attention""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads mamba_n_heads
        mamba_num_heads n_mamba_heads zero_expert_num""",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token
        moe_k moe_topk linear_num_key_heads n_group num_expert_group n_groups altup_num_inputs
        index_n_heads indexer_n_heads""",
    1: "topk_group first_k_dense_replace",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYER_COUNTS = """num_hidden_layers depth n_layer n_layers num_layers decoder_layers
    num_decoder_layers encoder_layers"""
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type")
# These are set even where their default is None, which for the others turns a feature off.
_NEEDED = """head_dim num_key_value_heads num_experts_per_tok n_routed_experts indexer_n_heads
    indexer_head_dim indexer_budget"""
_OTHERS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "is_decoder": True}

# Where the rules above do not give a valid configuration.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}
_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# These cannot continue a text from its tokens alone, so no small model of them has logits.
NEED_MORE_THAN_TEXT = {
    "gemma4_assistant": "Drafts for another model, from that model's cache",
    "gemma4_unified_assistant": "Drafts for another model, from that model's cache",
    "musicgen": "Generates sound",
    "musicgen_melody": "Generates sound",
    "whisper": "Transcribes, and exports as a [speech model](tasks.md) instead",
}
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "emu3": {"vocabulary_map": {"<image>": 2}},
    "gemma4_unified_text": {**_SHARING, "global_head_dim": 32},
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [2, 2, 4]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 64},
    },
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots3_note_text": {
        **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 2),
        **dict.fromkeys(["swa_q_lora_rank", "swa_kv_lora_rank", "swa_head_dim"], 32),
        **dict.fromkeys(["swa_qk_nope_head_dim", "swa_v_head_dim"], 16),
        "use_dsa": True,
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {**_SHARING, "intermediate_size": 96},
    "gemma4_text": {**_SHARING, "global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_num_local_tokens": 8,
        "index_compression": 4,
        "index_pool_size": 64,
    },
    "lfm2": _CONVOLVING,
    "lfm2_moe": {**_CONVOLVING, "num_dense_layers": 1},
    "mamba2": {"head_dim": 32},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "n_mamba_heads": 2,
    },
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def architectures():
    """Each `model_type` once, although a few have two names."""
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return [kind for kind in names if transformers.CONFIG_MAPPING[kind].model_type == kind]


def tiny_random_model(kind, repeats_layers=True, **settings):
    """With every parameter random, since many start at a zero or a one that hides their effect.

    It has at least two layers, or without `repeats_layers` one if they would be alike.
    """
    with torch.device("meta"):
        outline = _build(kind, 2, settings)
    count = outline.num_parameters()
    assert count < 50_000_000, f"{kind} needs smaller sizes: it has {count:,} parameters"
    torch.manual_seed(0)
    model = _build(kind, 2 if repeats_layers or _layers_differ(outline) else 1, settings)
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def _build(kind, fewest_layers, settings):
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**_tiny_settings(config_class(), fewest_layers) | settings)
    multimodal.avoid_timm(config)
    auto = AutoModelForMultimodalLM if multimodal.is_multimodal(config) else AutoModelForCausalLM
    return auto.from_config(config, attn_implementation="eager", experts_implementation="eager")


def _layers_differ(model):
    """In their modules, or in any of their settings but their own number."""

    def described(layer):
        settings = [
            (name, value)
            for module in layer.modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float | str) and not name.startswith("layer_id")
        ]
        return repr(layer), *settings

    modules = model.get_decoder().modules()
    return len({described(x) for x in modules if isinstance(x, GradientCheckpointingLayer)}) != 1


def _tiny_settings(config, fewest_layers):
    defaults = config.to_dict()
    needed = _NEEDED.split()
    settings = {
        name: size
        for name, size in _SIZE_OF.items()
        if name in defaults and ((type(defaults[name]) is int and defaults[name]) or name in needed)
    }
    if "qk_rope_head_dim" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    # One layer of each kind.
    kinds = {name: [*dict.fromkeys(defaults[name])] for name in _LAYER_LISTS if defaults.get(name)}
    layers = max([fewest_layers, *map(len, kinds.values())])
    settings |= {name: (each + each[-1:] * layers)[:layers] for name, each in kinds.items()}
    settings |= {name: layers for name in _LAYER_COUNTS.split() if name in defaults}
    settings |= {name: value for name, value in _OTHERS.items() if name in defaults}
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            settings[name] = {"model_type": part.model_type, **_tiny_settings(part, fewest_layers)}
    return settings | _OWN.get(config.model_type, {})
