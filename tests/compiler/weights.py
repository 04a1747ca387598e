"""Low-bit weights with chosen codes, in the form that torchao's configs export."""

import torch
import torch.nn.functional as F
import torchao.quantization  # noqa: F401  (defines torchao's operators)


class QuantizedLinear(torch.nn.Module):
    def __init__(self, codes, scales, zeros, bits, group, bias=None):
        super().__init__()
        self.bits = bits
        self.group = group
        for name, tensor in {
            "codes": codes,
            "scales": scales,
            "zeros": zeros,
            "bias": bias,
        }.items():
            self.register_buffer(name, tensor)

    def weight(self):
        if self.scales.dtype is torch.float64:  # the reference
            spread = (x.repeat_interleave(self.group, 1) for x in (self.scales, self.zeros))
            scales, zeros = spread
            return (self.codes.double() - zeros) * scales
        half = 2 ** (self.bits - 1)
        return torch.ops.torchao.dequantize_affine(
            *(self.codes, [1, self.group], self.scales, self.zeros, torch.int8, -half, half - 1),
            output_dtype=self.scales.dtype,
        )

    def forward(self, x):
        return F.linear(x, self.weight(), self.bias)


def random_linear(
    depth, columns, bits=4, group=32, dtype=torch.float32, symmetric=False, bias=False
):
    half = 2 ** (bits - 1)
    groups = (columns, depth // group)
    codes = torch.randint(-half, half, (columns, depth), dtype=torch.int8)
    scales = ((torch.rand(groups) + 0.5) / half / depth**0.5).to(dtype)
    zeros = torch.randint(-half, half, groups, dtype=torch.int8) * (not symmetric)
    offset = torch.randn(columns).to(dtype) if bias else None
    return QuantizedLinear(codes, scales, zeros, bits, group, offset)


def exact_linear(codes, dtype, bits=4):
    """The codes are the weights."""
    rows, depth = codes.shape
    scales, zeros = torch.ones(rows, 1, dtype=dtype), torch.zeros(rows, 1, dtype=torch.int8)
    return QuantizedLinear(codes.to(torch.int8), scales, zeros, bits, depth)


class Each(torch.nn.Module):
    """Runs each layer on an input of its own, so that many cases share one export."""

    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]
