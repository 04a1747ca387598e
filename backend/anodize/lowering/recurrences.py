"""Linear recurrences: the gated delta rule and Mamba's scan."""

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.positions import checked_positions
from anodize.ir.recurrence import Recurrence, Tokens
from anodize.ir.scalar import Apply, Load, Scalar
from anodize.ir.values import Map, Value, axes
from anodize.lowering.attention import repeat_heads
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported

MAX_COLUMNS = 512  # that a SIMD group has registers for


@lowers("anodize::recurrence")
def recurrence(
    op: Op,
    states: Value,
    slot: Value,
    continues: Value,
    query: Value,
    key: Value,
    value: Value,
    decay: Value,
    strength: Value,
    corrects: bool,
    normalizes: bool,
) -> tuple[Value, Value]:
    slots, heads, _, columns = states.shape
    length = value.shape[0]
    first = checked_positions(op.graph, slot, slots, f"the slot of {op.place}")((0,))

    def for_each_head(x: Value) -> Value:
        return views.transpose(repeat_heads(views.transpose(x, 0, 1), heads), 0, 1)

    def place(taken: Index, *element: Index) -> Indices:
        return (first + taken) % slots, *element

    def start(stored: Scalar) -> Scalar:
        return sc.where(continues.at((0,)), stored, 0)

    query = views.reshape(for_each_head(query), (length, heads, 1, columns))
    tokens = Tokens(query, for_each_head(key), value, decay, strength, corrects, normalizes)
    result = Recurrence(states, place, ix.high(slots), start, _checked(tokens, states))
    return views.reshape(result.outputs, op.shape), result


@lowers("llama::gated_delta_rule", "llama::channelwise_gated_delta_rule")
def gated_delta_rule(
    op: Op, query: Value, key: Value, value: Value, decay: Value, beta: Value, state: Value
) -> tuple[Value, Value]:
    """ExecuTorch's. Operands start with [batch, heads, tokens], and the state is transposed."""
    batch, heads, length, columns = key.shape
    queries, rows = query.shape[1] // heads, value.shape[3]

    def by_token(x: Value, *shape: Index) -> Value:
        order = (2, 0, 1, 3)[: len(x.shape)]
        return views.reshape(views.permute(x, order), (length, batch * heads, *shape))

    def place(_: Index, head: Index, row: Index, column: Index) -> Indices:
        return *ix.unflatten(head, (batch, heads)), column, row

    tokens = Tokens(
        by_token(query, queries, columns),
        by_token(key, columns),
        by_token(value, rows),
        by_token(decay, 1, ix.product(decay.shape[3:])),
        by_token(beta, 1),
        corrects=True,
        normalizes=False,
    )
    state, factor = _unscaled(state)
    result = Recurrence(state, place, 1, lambda stored: stored * factor, _checked(tokens, state))
    outputs = views.reshape(result.outputs, (length, batch, heads * queries, rows))
    return views.permute(outputs, (1, 2, 0, 3)), result


def _unscaled(state: Value) -> tuple[Value, Scalar]:
    """A model starts afresh by multiplying its state by 0 or 1, which would take a copy of it."""
    at = axes(state.shape)
    load = state.at(at)
    if isinstance(load, Load) and isinstance(load.value, Map) and load.indices == at:
        match load.value.definition(at):
            case Apply(function="*", operands=(Load(value=whole) as element, factor)):
                is_whole = (whole.shape, whole.dtype) == (state.shape, state.dtype)
                varies = any(ix.variables_of(*node.indices) for node in sc.walk([factor]))
                if is_whole and element.indices == at and not varies:
                    return whole, factor
    return state, sc.literal(1, DType.float32)


def _checked(tokens: Tokens, states: Value) -> Tokens:
    if states.dtype is not DType.float32:
        raise Unsupported("its state is not float32")
    sizes = (*tokens.query.shape[2:], tokens.value.shape[2])
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise Unsupported("the sizes of a head must be fixed, and not 0")
    if ix.high(tokens.key.shape[2]) > MAX_COLUMNS:
        raise Unsupported(f"a key has more than {MAX_COLUMNS} elements")
    return tokens
