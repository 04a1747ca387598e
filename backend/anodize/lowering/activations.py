"""Activation functions. Those that are not here decompose into ones that fuse just as well."""

import math
from functools import partial

from anodize.ir import scalar as sc
from anodize.ir.scalar import Scalar, apply
from anodize.ir.values import Value
from anodize.lowering.elementwise import pointwise, register
from anodize.lowering.registry import Op, lowers


def _elu(x: Scalar, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Scalar:
    below = alpha * apply("exp_minus_one", x * input_scale)
    return sc.where(apply(">", x, 0), x, below) * scale


register(
    {
        "relu": lambda x: apply("maximum", x, 0),
        "leaky_relu": lambda x, slope: sc.where(apply(">", x, 0), x, x * slope),
        "elu": _elu,
        "sigmoid": partial(apply, "sigmoid"),
    }
)
register({"silu": lambda x: x * apply("sigmoid", x)}, whole=True)


@lowers("gelu")
def gelu(op: Op, x: Value, *, approximate: str) -> Value:
    def exact(a: Scalar) -> Scalar:
        return 0.5 * a * (1 + apply("error_function", a * math.sqrt(0.5)))

    def with_tanh(a: Scalar) -> Scalar:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which cannot overflow to NaN.
        return a * apply("sigmoid", math.sqrt(8 / math.pi) * (a + 0.044715 * a * a * a))

    return pointwise(op, with_tanh if approximate == "tanh" else exact, x)
