"""Tiny random vision-language models with their real processors, and pictures for them."""

import copy

import PIL.Image
import torch
import transformers as hf

from anodize.tasks.image_calibration import picture as drawn
from tests.llm import models

CONTEXT = 320
_MARKS = {
    "image_token": "<image>",
    "video_token": "<|video|>",
    "audio_token": "<audio>",
    **dict.fromkeys(["boi_token", "boa_token", "image_start_token", "start_image_token"], "<open>"),
    **dict.fromkeys(["eoi_token", "eoa_token", "image_end_token", "end_image_token"], "<close>"),
    "context_image_token": "<image>",
    "pad_token": "<pad>",
}
_OTHER_MARKS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
VOCABULARY = 400
IMAGE = models.VOCABULARY
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_TEMPLATES = {
    **dict.fromkeys(
        ["qwen3_5", "qwen3_vl", "qwen2_vl", "qwen2_5_vl"],
        TEMPLATE.replace("<image>", "<open><image><close>"),
    ),
    "gemma3": TEMPLATE.replace("<image>", "<open>"),
    # It shows nothing of a plain string.
    "llava": TEMPLATE.replace("{{ m.content }}", ""),
}

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_LLAMA = {**_TEXT, "model_type": "llama"}
_TWO = {**_TEXT, "num_hidden_layers": 2}
_WINDOWED = {**_TWO, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 4,
}
_SQUARE = {**_ENCODER, "image_size": 16}
_CELLS = {"depth": 1, "hidden_size": 32, "num_heads": 1, "patch_size": 4}
_MERGED = {**_CELLS, "intermediate_size": 64, "out_hidden_size": 64}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_CLIP = {**_SQUARE, "model_type": "clip_vision_model", "num_hidden_layers": 2}
_TILES = {"text_config": _LLAMA, "vision_config": _SQUARE, "scale_factor": 2, "pad_token_id": 0}
_CONFIGS = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "qwen3_5": {
        "text_config": {
            **_TWO,
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
            **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 32),
            **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
        },
        "vision_config": {**_MERGED, "num_position_embeddings": 25},
    },
    "qwen3_vl": {
        "text_config": {**_TWO, "rope_parameters": _ROPE},
        "vision_config": {
            **_MERGED,
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [0],
        },
    },
    "qwen2_vl": {
        "text_config": {**_TEXT, "rope_parameters": _ROPE},
        "vision_config": {**_CELLS, "embed_dim": 32, "hidden_size": 64},
    },
    "qwen2_5_vl": {
        "text_config": {**_TEXT, "rope_parameters": _ROPE},
        "vision_config": {**_MERGED, "depth": 2, "window_size": 16, "fullatt_block_indexes": [1]},
    },
    "gemma4": {
        "text_config": {
            **_WINDOWED,
            "global_head_dim": 32,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 32,
            "use_bidirectional_attention": "vision",
        },
        "vision_config": {
            **_ENCODER,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "pooling_kernel_size": 2,
            "position_embedding_size": 160,
        },
    },
    "gemma3": {"text_config": _WINDOWED, "vision_config": _SQUARE, "mm_tokens_per_image": 4},
    "lfm2_vl": {
        "text_config": {**_TWO, "layer_types": ["conv", "full_attention"]},
        "vision_config": {**_ENCODER, "num_patches": 16, "vision_use_head": False},
        "projector_hidden_size": 64,
    },
    "llava": {"text_config": _LLAMA, "vision_config": _CLIP},
    "llava_next": {"text_config": _LLAMA, "vision_config": _CLIP},
    "internvl": {"text_config": _LLAMA, "vision_config": _SQUARE},
    "paligemma": {
        "text_config": {**_TEXT, "model_type": "gemma"},
        "vision_config": {**_SQUARE, "model_type": "siglip_vision_model", "projection_dim": 64},
        "projection_dim": 64,
    },
}


def _processor(kind, tokenizer):
    shared = {"tokenizer": tokenizer, "chat_template": _TEMPLATES.get(kind, TEMPLATE)}
    square = {"size": {"height": 16, "width": 16}}
    tiles = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    cropped = {"size": {"shortest_edge": 18}, "crop_size": square["size"]}
    clip = {"patch_size": 4, "vision_feature_select_strategy": "default"}
    clip |= {"num_additional_image_tokens": 1, **shared}
    if kind.startswith("qwen"):
        images = hf.Qwen2VLImageProcessor(patch_size=4, min_pixels=4 * 64, max_pixels=40 * 64)
        if kind.startswith("qwen2"):
            videos = hf.Qwen2VLVideoProcessor()
            return hf.Qwen2VLProcessor(images, video_processor=videos, **shared)
        return hf.Qwen3VLProcessor(images, video_processor=hf.Qwen3VLVideoProcessor(), **shared)
    return {
        "idefics3": lambda: hf.Idefics3Processor(
            hf.Idefics3ImageProcessor(**tiles), image_seq_len=4, **shared
        ),
        "smolvlm": lambda: hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(**tiles, do_image_splitting=False),
            video_processor=hf.SmolVLMVideoProcessor(),
            image_seq_len=4,
            **shared,
        ),
        "gemma4": lambda: hf.Gemma4Processor(
            hf.Gemma4AudioFeatureExtractor(),
            hf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70),
            video_processor=hf.Gemma4VideoProcessor(),
            **shared,
        ),
        "gemma3": lambda: hf.Gemma3Processor(
            hf.Gemma3ImageProcessor(**square), image_seq_length=4, **shared
        ),
        "lfm2_vl": lambda: hf.Lfm2VlProcessor(
            hf.Lfm2VlImageProcessor(
                encoder_patch_size=4,
                tile_size=32,
                max_tiles=4,
                min_image_tokens=4,
                max_image_tokens=16,
            ),
            **shared,
        ),
        "llava": lambda: hf.LlavaProcessor(hf.CLIPImageProcessor(**cropped), **clip),
        "llava_next": lambda: hf.LlavaNextProcessor(
            hf.LlavaNextImageProcessor(**cropped, image_grid_pinpoints=[[16, 32], [32, 16]]), **clip
        ),
        "internvl": lambda: hf.InternVLProcessor(
            hf.GotOcr2ImageProcessor(**square, max_patches=6),
            video_processor=hf.InternVLVideoProcessor(),
            image_seq_length=4,
            **shared,
        ),
        "paligemma": lambda: hf.PaliGemmaProcessor(
            hf.SiglipImageProcessor(**square, image_seq_length=16), tokenizer
        ),
    }[kind]()


def save_checkpoint(folder, kind="idefics3"):
    backend = copy.deepcopy(models.tiny_tokenizer().backend_tokenizer)
    backend.add_special_tokens([*dict.fromkeys(_MARKS.values()), *_OTHER_MARKS])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<turn>", eos_token="<end>", **_MARKS
    )
    _processor(kind, tokenizer).save_pretrained(folder)

    torch.manual_seed(0)
    settings = copy.deepcopy(_CONFIGS[kind])
    config = hf.AutoConfig.for_model(kind, **settings)
    config.image_token_id = IMAGE
    model = hf.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    # Many start at a zero or a one that hides their effect.
    for name, parameter in model.named_parameters():
        parameter += 0.1 * torch.randn_like(parameter)
        # Gemma 4 does not scale its scores, and learns small gains instead.
        if kind == "gemma4" and "q_norm" in name:
            parameter *= 32**-0.5
        # Its table of positions starts at one, which drowns the pixels.
        if kind == "gemma4" and "position_embedding_table" in name:
            parameter -= parameter.mean()
    # With these suppressed, a reply goes on until its limit, and is text.
    model.generation_config.suppress_tokens = [0, 1, *range(IMAGE, VOCABULARY)]
    model.save_pretrained(folder)
    return folder


def picture(number, width, height):
    return PIL.Image.fromarray(drawn(number, width, height).numpy())


class Original:
    """transformers' own answers, to messages in Anodize's form."""

    def __init__(self, folder):
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, messages):
        def parts(message):
            images = [{"type": "image", "image": x} for x in message.get("images", ())]
            return [*images, {"type": "text", "text": message["content"]}]

        return self.processor.apply_chat_template(
            [{"role": message["role"], "content": parts(message)} for message in messages],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    @torch.no_grad()
    def logits(self, messages):
        """The prompt's tokens, and the logits after it."""
        inputs = self.inputs(messages)
        return inputs.input_ids[0].tolist(), self.model(**inputs, use_cache=False).logits[0, -1]

    def reply(self, messages, count, **settings):
        inputs = self.inputs(messages)
        tokens = self.model.generate(**inputs, max_new_tokens=count, do_sample=False, **settings)
        # A reply that is cut short leaves out the character that it had begun.
        return self.processor.decode(tokens[0, inputs.input_ids.shape[1] :]).rstrip("\ufffd")


def user(text, *images):
    return {"role": "user", "content": text, "images": list(images)}
