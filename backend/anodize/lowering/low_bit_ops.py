"""torchao's low-bit linear operators, which become the same matmul as any other low-bit layer."""

from functools import partial

from anodize.ir.values import Value
from anodize.lowering.matmul import product
from anodize.lowering.quantized import low_bit
from anodize.lowering.registry import Op, lowers
from anodize.ops.low_bit_family import MIXED_LINEAR, TORCHAO_LINEARS


@lowers(MIXED_LINEAR.name, folds=False)
def low_bit_linear(
    op: Op, x: Value, stream: Value, group: int, scales: Value, offsets: Value, bits: int
) -> Value:
    return product(op, x, low_bit(op, stream, bits, group, x.shape[1], scales, offsets))


for _bits, _operator in TORCHAO_LINEARS.items():
    lowers(_operator.name, folds=False)(partial(low_bit_linear, bits=_bits))
