"""Launches `attention.metal`, with the keys of a long context split among threadgroups."""

from collections.abc import Iterator
from dataclasses import dataclass

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.positions import Window, visible_keys
from anodize.ir.scalar import Scalar
from anodize.ir.templates import SLICE, Attention
from anodize.ir.values import Buffer, Map, Region, Source, Store, Term, Value, reduce
from anodize.ir.views import padded_at
from anodize.kernels.devices import Device, per_device, power_of_two_above, tile_per_device
from anodize.kernels.emit import Method
from anodize.kernels.launch import Kernel, Launch
from anodize.kernels.loops import launch_loops

MAX_SPLITS = 64
MAX_SPLIT_QUERIES = 8  # with more, the queries alone fill the GPU
MAX_SHARED_ELEMENTS = 512  # heads times head size in one threadgroup, to fit its memory


def launch_attention(attention: Attention, faults: list[str]) -> Iterator[Launch]:
    splits = _splits(attention)
    is_whole = ix.at_most(splits, 1)
    if is_whole != 0:
        yield _launch(attention, faults, None, is_whole)
    if is_whole != 1:
        partials = _Partials.allocate(attention, splits)
        yield _launch(attention, faults, partials, ix.negated(is_whole))
        yield launch_loops([partials.merged(attention)], faults, ix.negated(is_whole))


@dataclass(frozen=True)
class _Partials:
    """Each split's result, and the peak and total of its softmax."""

    splits: Index
    results: Value
    peaks: Value
    totals: Value

    @staticmethod
    def allocate(attention: Attention, splits: Index) -> "_Partials":
        def scratch(*shape: Index) -> Value:
            return Source(shape, Buffer(Region.Arena, DType.float32, ix.product(shape)))

        queries = ix.minimum(attention.queries, MAX_SPLIT_QUERIES)
        shape = (attention.batch, queries, attention.heads, ix.high(splits))
        return _Partials(
            splits, scratch(*shape, attention.value_size), scratch(*shape), scratch(*shape)
        )

    def merged(self, attention: Attention) -> Map:
        """The splits' results, each weighted by its share of the whole softmax."""

        def over_splits(combine: str, term: Term) -> Value:
            value = reduce(attention.shape, DType.float32, combine, self.splits, term)
            value.inlined = True
            return value

        def weight(at: Indices, split: Index) -> Scalar:
            own = (*at[:3], split)
            return sc.apply("rescaling", self.peaks.at(own), peak.at(at)) * self.totals.at(own)

        def element(at: Indices) -> Scalar:
            return sc.where(
                sc.apply("==", total.at(at), 0), total.at(at), sums.at(at) / total.at(at)
            )

        peak = over_splits("Maximum", lambda at, split: self.peaks.at((*at[:3], split)))
        total = over_splits("Sum", weight)
        sums = over_splits(
            "Sum", lambda at, split: weight(at, split) * self.results.at((*at[:3], split, at[3]))
        )
        result = Map(attention.shape, attention.dtype, element, keep=True)
        result.buffer = attention.buffer
        result.origin = attention.origin
        return result


def _window(attention: Attention, batch: Index, head: Index, query: Index) -> Window:
    key = ix.variable("key", attention.keys)
    if attention.mask is None:
        return Window(0, attention.keys, ())
    mask = attention.mask.at((batch, head, query, key))
    window = visible_keys(mask, key, attention.keys)
    if key == 0 or ix.variables_of(window.start, window.end) & ix.variables_of(head):
        return Window(0, attention.keys, (mask,))
    return window


def _splits(attention: Attention) -> Index:
    """How many threadgroups share one query's keys, judged from the last query's window."""
    window = _window(attention, 0, ix.variable("head", attention.heads), attention.queries - 1)
    keys = window.end - window.start
    keys = ix.clamp(keys, 1, attention.keys) if ix.on_host(keys) else attention.keys
    is_narrow = ix.at_most(attention.batch * attention.queries, MAX_SPLIT_QUERIES)
    splits = per_device(lambda d: ix.minimum(ix.ceil_divide(keys, d.keys_per_split), MAX_SPLITS))
    return ix.select(is_narrow, splits, 1)


def _heads_sharing_keys(attention: Attention) -> int:
    """The most consecutive heads that read the same keys and values, within what fits."""
    heads = attention.heads
    largest = MAX_SHARED_ELEMENTS // ix.high(ix.maximum(attention.key_size, attention.value_size))

    def share(size: int) -> bool:
        batch, key, element = (ix.variable(name, 1 << 20) for name in ("batch", "key", "element"))
        first = ix.variable("group", heads // size) * size
        return all(
            len({operand.at((batch, first + h, key, element)) for h in range(size)}) == 1
            for operand in (attention.key, attention.value)
        )

    return next((n for n in range(largest, 1, -1) if heads % n == 0 and share(n)), 1)


def _tile(device: Device, size: int) -> dict[str, int]:
    team = min(power_of_two_above(-(-size // SLICE)), 32, device.attention_threads)
    return {"KEYS": device.attention_keys, "TEAM": team, "THREADS": device.attention_threads}


def _launch(
    attention: Attention, faults: list[str], partials: _Partials | None, guard: Index
) -> Launch:
    key_size, value_size = ix.high(attention.key_size), ix.high(attention.value_size)
    tile = tile_per_device(lambda device: _tile(device, max(key_size, value_size)))
    # A short context is bound by latency, so its heads run side by side; a long one by bandwidth.
    heads = _heads_sharing_keys(attention) if partials else 1
    splits = partials.splits if partials else 1

    kernel = Kernel(faults)
    batch = ix.variable("batch", attention.batch)
    head = ix.variable("head", attention.heads)
    query = ix.variable("query", attention.queries)
    _write_loads(kernel, attention, batch, head)
    _write_mask(kernel, attention, _window(attention, batch, head, query))
    _write_store(kernel, attention, partials, (batch, query, head))
    return kernel.launch(
        "attention",
        f"Attention<{key_size}, {value_size}, {heads}, KEYS, TEAM, THREADS>",
        macros=tile,
        threadgroups=[attention.heads // heads * splits, attention.queries, attention.batch],
        threads=tile["THREADS"],
        guard=guard,
        label=f"attention {ix.high(attention.heads)}x{key_size}" + (" (split)" if partials else ""),
        values=[attention],
    )


def _write_loads(kernel: Kernel, attention: Attention, batch: Index, head: Index) -> None:
    largest = max(ix.high(attention.key_size), ix.high(attention.value_size))
    first = ix.variable("slice", power_of_two_above(-(-largest // SLICE))) * SLICE
    operands = {"query": attention.query, "key": attention.key, "value": attention.value}
    for name, operand in operands.items():
        position = ix.variable("position", operand.shape[2])
        elements = [padded_at(operand, (batch, head, position, first + i)) for i in range(SLICE)]
        if name == "query":
            elements = [element * attention.scale for element in elements]
        method = Method(kernel)
        method.fill({"x": elements})
        method.finish(f"void {name}(int batch, int head, int position, int slice, thread float* x)")


def _write_mask(kernel: Kernel, attention: Attention, window: Window) -> None:
    method = Method(kernel)
    method.fill({"bounds": [sc.Position(window.start), sc.Position(window.end)]})
    method.finish("void window(int batch, int query, thread int* bounds)")

    score: Scalar = sc.Named("score", DType.float32)
    for term in window.rest:
        score = (
            sc.where(term, score, -float("inf")) if term.dtype is DType.boolean else score + term
        )
    method = Method(kernel)
    method.line(f"return {method.scalar(score)};")
    method.finish("float masked(int batch, int head, int query, int key, float score)")


def _write_store(
    kernel: Kernel, attention: Attention, partials: _Partials | None, place: Indices
) -> None:
    element = ix.variable("element", attention.value_size)
    result, peak, total = (sc.Named(name, DType.float32) for name in ("result", "peak", "total"))
    stores = [Store(attention, (*place, element), result)]
    if partials:
        own = (*place, ix.variable("split", partials.splits))
        is_first = ix.equal(element, 0)
        stores = [
            Store(partials.results, (*own, element), result),
            Store(partials.peaks, own, peak, is_first),
            Store(partials.totals, own, total, is_first),
        ]
    method = Method(kernel)
    method.stores(stores)
    method.finish(
        "void store(int batch, int head, int query, int split, int element, float result, "
        "float peak, float total)"
    )
    method = Method(kernel)
    method.line(f"return {method.index(partials.splits if partials else 1)};")
    method.finish("int splits()")
