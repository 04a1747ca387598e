"""From ATen operators to the IR, one file to a family. Importing a file registers its operators."""

from anodize.lowering import (  # noqa: F401
    attention,
    creation,
    elementwise,
    indexing,
    matmul,
    quantized,
    reductions,
    shapes,
    symbolic,
)
