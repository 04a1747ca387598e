"""Quantizes a model as a user would, and inspects the result."""

import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from anodize import AnodizeQuantizer

PRODUCTS = ("linear", "conv1d", "conv2d", "matmul", "bmm", "addmm")


def quantized(model, *inputs, quantizer=None, dynamic=None):
    module = torch.export.export(model.eval(), inputs, dynamic_shapes=dynamic).module()
    prepared = prepare_pt2e(module, quantizer or AnodizeQuantizer())
    prepared(*inputs)
    return convert_pt2e(prepared)


def operator(node):
    return getattr(node.target, "__name__", "").split(".")[0]


def quantized_products(converted):
    """The module of each product whose second operand comes from a dequantize."""

    def is_dequantized(node):
        if operator(node) in ("view", "reshape", "transpose", "repeat_interleave"):
            return is_dequantized(node.args[0])
        return operator(node).startswith("dequantize")

    return [
        list(node.meta["nn_module_stack"].values())[-1][0]
        for node in converted.graph.nodes
        if operator(node) in PRODUCTS and is_dequantized(node.args[1])
    ]


def integer_dispatches(loaded):
    return [dispatch for dispatch in loaded.explain().program if "integer" in dispatch.label]
