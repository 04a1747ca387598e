"""Launches `attention.metal` for a few queries, and `tiled_attention.metal` for more."""

from collections.abc import Iterator
from functools import partial

from anodize.ir import index as ix
from anodize.ir.attention import Attention
from anodize.ir.dtypes import DType
from anodize.ir.formats import SLICE
from anodize.ir.index import Index
from anodize.ir.reading import Inlined
from anodize.ir.values import Buffer, Region, axes
from anodize.kernels.attention_operands import AttentionOperands, Partials, key_range
from anodize.kernels.attention_prologue import write_prologue
from anodize.kernels.choices import all_of, power_of_two_above, power_of_two_below
from anodize.kernels.devices import SIMD_WIDTH, Device
from anodize.kernels.launch import Binding, Launch, Planning
from anodize.kernels.loops import describe
from anodize.kernels.tiling import LANES_PER_QUERY, Tiling
from anodize.schedule.decisions import AttentionStep


def launch_attention(step: AttentionStep, planning: Planning) -> Iterator[Launch]:
    """One launch for each way to divide the work that can occur, under a guard."""
    attention = step.attention
    per_device = planning.target.choose
    is_tiled = partial(_is_tiled, attention)
    visible = _visible_keys(attention, planning.placement.inlined)

    def is_split(device: Device) -> Index:
        return all_of(ix.negated(is_tiled(device)), ix.less(1, _splits(device, attention, visible)))

    def is_whole(device: Device) -> Index:
        return all_of(ix.negated(is_tiled(device)), ix.negated(is_split(device)))

    if (guard := per_device(is_whole)) != 0:
        yield _by_query(step, planning, guard)
    if (guard := per_device(is_split)) != 0:
        most_rows = per_device(lambda device: device.split_queries)
        rows = ix.minimum(attention.batch * attention.queries, most_rows)
        splits = per_device(lambda device: _splits(device, attention, visible))
        most = ix.high(per_device(lambda device: device.most_partials))
        partials = Partials.allocate(rows, attention.heads, splits, attention.value_size, most)
        shared = _heads_sharing_keys(planning.target.device, attention)

        def is_crowded(device: Device) -> Index:
            """Then bandwidth is the limit, and heads should share loads rather than run abreast."""
            threads = (
                rows * attention.heads * _splits(device, attention, visible) * device.split_threads
            )
            return ix.at_most(2 * device.busy_threads, threads) if shared > 1 else 0

        if (abreast := per_device(lambda d: all_of(is_split(d), ix.negated(is_crowded(d))))) != 0:
            yield _by_query(step, planning, abreast, "split", partials)
        if (together := per_device(lambda d: all_of(is_split(d), is_crowded(d)))) != 0:
            yield _by_query(step, planning, together, "split, grouped", partials, shared)
        yield _by_query(step, planning, guard, "merge", merged=partials.merged(attention))
    if (guard := per_device(is_tiled)) != 0:
        yield _tiled(attention, planning, guard)


def runs_prologue(step: AttentionStep, device: Device) -> Index:
    """Only the kernel for a few queries does, and only if a head's part is small."""
    attention = step.attention
    elements = sum(ix.product(loop.domain) for loop in step.prologue)
    has_threadgroups = ix.less(0, attention.batch * attention.queries)
    is_small = ix.at_most(elements, device.prologue_elements)
    return all_of(ix.negated(_is_tiled(attention, device)), has_threadgroups, is_small)


def _is_tiled(attention: Attention, device: Device) -> Index:
    can_tile = attention.largest_size * attention.staged_type.size <= device.tiled_head_bytes
    return ix.less(device.few_queries, attention.queries) if can_tile else 0


def _visible_keys(attention: Attention, inlined: Inlined) -> Index:
    """How many keys the last query sees, as far as the host can tell."""
    visible = key_range(attention, 0, attention.queries - 1, inlined)
    keys = visible.end - visible.start
    return ix.clamp(keys, 1, attention.keys) if ix.on_host(keys) else attention.keys


def _touched(attention: Attention, inlined: Inlined, buffer: Buffer, _: Binding) -> Index:
    """Of a cache, only the visible part is read."""
    if buffer.region is not Region.State:
        return buffer.count
    whole = ix.high(buffer.count)
    return whole * _visible_keys(attention, inlined) // ix.maximum(attention.keys, 1)


def _splits(device: Device, attention: Attention, keys: Index) -> Index:
    """How many threadgroups share one query's visible keys."""
    queries = attention.batch * attention.queries
    most = ix.clamp(device.most_partials // ix.maximum(queries, 1), 1, device.most_splits)
    splits = ix.minimum(ix.ceil_divide(keys, device.keys_per_split), most)
    is_narrow = ix.at_most(queries, device.split_queries)
    unsplit = device.unsplit_keys + device.more_unsplit_keys * (attention.queries - 1)
    return ix.select(all_of(is_narrow, ix.less(unsplit, keys)), splits, 1)


def _heads_sharing_keys(device: Device, attention: Attention) -> int:
    """The most consecutive heads that read the same keys and values, within what fits."""
    heads = attention.heads

    def share(count: int) -> bool:
        first = ix.variable("group", heads // count) * count
        for operand in (attention.key, attention.value):
            batch, _, key, element = axes(operand.shape)
            if len({operand.at((batch, first + h, key, element)) for h in range(count)}) > 1:
                return False
        return True

    most = device.grouped_elements // power_of_two_above(attention.largest_size)
    return next((n for n in range(most, 1, -1) if heads % n == 0 and share(n)), 1)


def _by_query(
    step: AttentionStep,
    planning: Planning,
    guard: Index,
    variant: str = "by query",
    partials: Partials | None = None,
    heads: int = 1,
    merged: Attention | None = None,
) -> Launch:
    attention = merged or step.attention
    loops = [] if merged else step.prologue
    prepares = planning.target.choose(partial(runs_prologue, step))
    loops = loops if prepares != 0 else []

    def prefer(device: Device) -> dict[str, int]:
        slices = power_of_two_above(-(-attention.largest_size // SLICE))
        if variant == "by query":
            threads, stretch = device.attention_threads, device.unsplit_keys
            team = min(slices, max(slices // 2, device.attention_team), SIMD_WIDTH, threads)
        else:
            threads, stretch = device.split_threads, device.keys_per_split
            team = min(slices, SIMD_WIDTH, threads)
        # Each SIMD group leaves its sums in threadgroup memory.
        sums_bytes = heads * (slices * SLICE + 2) * DType.float32.size
        threads = min(
            threads, SIMD_WIDTH * power_of_two_below(device.threadgroup_bytes // sums_bytes)
        )
        # If it fits their registers, the teams load the whole stretch in one trip to memory.
        room = device.attention_bytes // (slices // team * SLICE * attention.value.dtype.size)
        room = room if heads == 1 else max(power_of_two_below(room // heads), device.grouped_keys)
        keys = min(-(-stretch * team // threads), room)
        return {"KEYS": max(keys, 1), "TEAM": team, "THREADS": threads}

    sizes = (ix.high(attention.key_size), ix.high(attention.value_size))
    tiling = Tiling("attention_by_query", (*sizes, heads))
    tile = planning.target.tile(prefer, tiling.rules)
    splits = partials.peaks.shape[2] if partials else 1
    head_groups = attention.heads // heads
    operands = AttentionOperands(attention, planning.placement.buffer(step.attention), planning)
    kernel = operands.with_element_stores(partials, head_groups)
    write_prologue(kernel, loops, prepares)
    before = [loop.loop for loop in loops]
    return kernel.launch(
        "attention",
        f"Attention<{attention.key_size}, {attention.value_size}, {heads}, {', '.join(tile)}>",
        **tiling.launch_arguments(tile, [splits * head_groups, attention.queries, attention.batch]),
        guard=guard,
        label=_label(attention, variant) + (f" after {describe(before)}" if before else ""),
        values=[attention, *before],
        touched=partial(_touched, attention, planning.placement.inlined),
    )


def _tiled(attention: Attention, planning: Planning, guard: Index) -> Launch:
    size = max(power_of_two_above(attention.largest_size), 64)
    head_bytes = size * attention.staged_type.size
    lane_bytes = size * (attention.staged_type.size + DType.float32.size) // LANES_PER_QUERY
    queries = ix.high(attention.batch * attention.heads * attention.queries)

    def prefer(device: Device) -> dict[str, Index]:
        """Once the GPU is full, more queries share each staging of the keys."""
        is_full = queries * LANES_PER_QUERY >= device.busy_threads
        threads = device.tiled_attention_threads[is_full]
        parts = 1 if lane_bytes <= device.query_bytes else 2
        parts = 4 if 2 * head_bytes > device.tiled_head_bytes else parts
        keys = max(device.attention_tile_bytes // head_bytes, 8)
        return {"KEYS": keys, "THREADS": threads * min(parts, 2), "PARTS": parts}

    head = (attention.staged_type, ix.high(attention.key_size), ix.high(attention.value_size))
    tiling = Tiling("tiled_attention", head)
    tile = planning.target.tile(prefer, tiling.rules)
    sizes = f"{attention.key_size}, {attention.value_size}"
    kernel = AttentionOperands(
        attention, planning.placement.buffer(attention), planning
    ).with_slice_stores()
    return kernel.launch(
        "tiled_attention",
        f"TiledAttention<{attention.staged_type.msl}, {sizes}, {', '.join(tile)}>",
        **tiling.launch_arguments(tile, [attention.heads, attention.queries, attention.batch]),
        guard=guard,
        label=_label(attention, "tiles"),
        values=[attention],
        touched=partial(_touched, attention, planning.placement.inlined),
    )


def _label(attention: Attention, variant: str) -> str:
    return f"attention {attention.heads}x{attention.value_size} ({variant})"
