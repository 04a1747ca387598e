"""Whisper as two methods of one program, which share the cross-attention cache by its name."""

import torch
import torch.nn.functional as F

LONGEST = 32


class _Cached(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.layers = model.model.decoder.layers
        self.heads = model.config.decoder_attention_heads
        size = model.config.d_model // self.heads
        for kind, slots in {"heard": model.config.max_source_positions, "said": LONGEST}.items():
            for name in (f"{kind}_{part}{n}" for part in "kv" for n in range(len(self.layers))):
                self.register_buffer(name, torch.zeros(1, self.heads, slots, size))

    def cache(self, kind, number):
        return [getattr(self, f"{kind}_{part}{number}") for part in "kv"]

    def split(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def keys_and_values(self, attention, x):
        return self.split(attention.k_proj(x)), self.split(attention.v_proj(x))


class Listening(_Cached):
    def forward(self, features):
        heard = self.model.model.encoder(features)[0]
        for number, layer in enumerate(self.layers):
            new = self.keys_and_values(layer.encoder_attn, heard)
            for cache, part in zip(self.cache("heard", number), new, strict=True):
                cache.copy_(part)
        return heard


class Decoding(_Cached):
    def forward(self, token, position):
        decoder = self.model.model.decoder
        x = decoder.embed_tokens(token) + decoder.embed_positions.weight[position]
        is_said = torch.arange(LONGEST)[None] <= position
        for number, layer in enumerate(self.layers):
            normal, said = layer.self_attn_layer_norm(x), self.cache("said", number)
            for cache, part in zip(
                said, self.keys_and_values(layer.self_attn, normal), strict=True
            ):
                cache.index_copy_(2, position, part)
            x = x + self.attend(layer.self_attn, normal, said, is_said)
            normal = layer.encoder_attn_layer_norm(x)
            x = x + self.attend(layer.encoder_attn, normal, self.cache("heard", number))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.model.proj_out(decoder.layer_norm(x))

    def attend(self, attention, x, cache, mask=None):
        result = F.scaled_dot_product_attention(self.split(attention.q_proj(x)), *cache, mask)
        return attention.out_proj(result.transpose(1, 2).flatten(2))
