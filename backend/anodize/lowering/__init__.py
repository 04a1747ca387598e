"""From ATen operators to the IR, one file to a family. Importing a file registers its operators."""

from anodize.lowering import (  # noqa: F401
    activations,
    attention,
    convolution,
    creation,
    elementwise,
    extremes,
    indexing,
    low_bit_ops,
    matmul,
    norms,
    pooling,
    quantized,
    quantized_bmm,
    quantized_dynamic,
    quantized_ops,
    reductions,
    shapes,
    symbolic,
)
