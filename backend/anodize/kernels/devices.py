"""The limits and tuning numbers of each class of GPU. None affects what a kernel computes.

Apple's rows are reasoned from published limits and from `make inspect`, and have not been timed on
its GPUs. The others are the simulator's executors.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

SIMD_WIDTH = 32


class MatmulTile(NamedTuple):
    """The parameters of `matmul.metal`, with the depth for 16-bit operands."""

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    deep: int


@dataclass(frozen=True)
class Device:
    names: tuple[str, ...]  # the GPU's name has one of these in it
    most_threads: int  # in a threadgroup
    threadgroup_bytes: int
    cores: int
    busy_threads: int  # how many threads it takes to fill the GPU
    widest_team: int  # threads that may share a reduction; 1 where exchanging values is slow
    idle_percent: int  # how many idle threads or cores are tolerated, for 100 that work

    # The scheduler's. A program has one schedule, so it takes them from its target's main device.
    most_inlined: int  # evaluations in one kernel; Apple's instruction cache is small
    most_repeats: int  # evaluations of one value in one kernel
    longest_row: int  # elements that the threads sharing one reduction may write
    small_loop_bytes: int  # a larger loop gains nothing from sharing a dispatch
    held_bytes: int  # of scratch memory, that states' writes may hold while they wait to share one
    prologue_terms: int  # of a reduction ahead of attention, which one SIMD group adds up
    redoing_weights: int  # of a matvec whose threadgroups each redo a residual or a gate

    loop_threads: int
    least_team: int  # for a row, if it is long enough
    least_team_share: int  # elements of a row for each thread; with fewer, combining dominates
    cached_share: int  # and with more, the row would leave the cache between passes
    chained_threads: int  # a larger loop is not worth running in one threadgroup to save a dispatch
    chained_visits: int  # nor is one with more terms
    # These shape generated source, so a program takes them from its target's main device.
    lone_rows: int  # with this many, a row whose terms lie far apart gets a single thread
    lone_terms: int  # as does a row with fewer terms than this
    large_loop: int  # fewer elements gain nothing from tiles, or from several rows to a thread
    unrolled_nodes: int  # in a loop's body; Apple's instruction cache is small
    unrolled_terms: int  # of a reduction
    transposing_tile: tuple[int, int]  # threads along the axis that it reads, and that it writes

    few_rows: int  # up to this many rows, a matmul streams its weights instead of tiling
    # A small matrix does so for more, while the extra rows times its weights are at most this. The
    # second is for one with a fused norm, which the other kernels leave to a dispatch of its own.
    spare_products: tuple[int, int]
    matvec_threads: int
    matvec_columns: int  # for each team, when the matrix is large enough to fill the GPU
    matvec_rows: int  # for each team, when there is more than one
    staged_depth: int  # inputs that a matvec keeps in threadgroup memory, over all its rows
    least_staged_columns: int  # that share one staging of the inputs
    normalized_share: int  # staged inputs that a thread has registers for, beside a norm's gains
    narrowest_team: int  # that still reads whole cache lines
    widest_reusing_team: int  # that takes more than a pair of columns
    side_by_side: int  # matvecs in one dispatch, each with its own code; shapes the source
    some_rows: int  # up to this many, it takes the thin kernel
    thin_rows: int  # for each threadgroup
    thin_columns: int  # for each threadgroup, when the matrix is large enough to fill the GPU
    # On a full GPU, the most that have registers for the largest tile, and the most for a smaller.
    thin_simd_groups: tuple[int, int, int]
    matmul_tiles: tuple[MatmulTile, ...]  # the first that fills the GPU, or the last
    stage_bytes: int  # of its operands, unless it is the last
    prefetched_words: int  # a larger chunk of weights takes too many registers to be loaded ahead
    prefetching_tile: int  # the most results whose sums leave registers for that
    tensor_tile: MatmulTile | None  # on a GPU that has tensor operations
    large_tile: int  # results in a tile that hides its neighbour's loads
    tall_tile_depth: int  # the least depth at which a tile may have more rows than columns

    # A mixture of experts, by how many tokens an expert gets on average:
    unsorted_pairs: int  # up to this many, each token reads its experts by itself
    thin_pairs: int  # up to this many, the sorted tokens take the thin kernel
    expert_prefetched_words: int  # in place of `prefetched_words`
    expert_tile_rows: tuple[int, int]  # the second if a chunk can fill it; shapes the source

    few_queries: int  # up to this many, attention takes one query at a time
    attention_threads: int
    split_threads: int  # the same when several threadgroups share a query
    attention_team: int  # lanes that share a key, unless its head is very wide
    attention_bytes: int  # of keys, that a lane has in flight
    grouped_keys: int  # but at least this many keys, where heads share them
    unsplit_keys: int  # a longer stretch of keys is shared among threadgroups
    more_unsplit_keys: int  # for each further query; none where heads gain more by sharing loads
    keys_per_split: int
    most_splits: int
    prologue_elements: int  # that a threadgroup may prepare for its own head
    most_partials: int  # queries times the splits of their keys
    split_queries: int  # with more, the queries alone fill the GPU
    grouped_elements: int  # heads times head size, where heads share keys; shapes the source
    tiled_head_bytes: int  # that threadgroup memory holds enough keys of; half, beside values
    query_bytes: int  # of a lane's query and sums; a wider head is shared among SIMD groups
    attention_tile_bytes: int  # of keys, and as much again of values
    tiled_attention_threads: tuple[int, int]  # while the GPU has room, and when it is full

    recurrence_columns: int  # of one row of a state, that a lane keeps in registers
    recurrence_rows: int  # for each team, which loads a token's key and query once for them all
    recurrence_threads: int
    recurrence_ahead: int  # tokens whose operands a lane holds or is waiting for


NEVER = 2**31

# The base M chips, with 7 to 10 cores. A GPU with a name that no row knows gets this one.
APPLE = Device(
    names=("Apple",),
    most_threads=1024,
    threadgroup_bytes=16 << 10,  # of 32 KB, since Xcode's Shader Validation doubles a kernel's
    cores=10,
    busy_threads=5120,
    widest_team=256,
    idle_percent=30,
    most_inlined=48,
    most_repeats=4,
    longest_row=1 << 16,
    small_loop_bytes=4 << 20,
    held_bytes=16 << 20,
    prologue_terms=1024,
    redoing_weights=1 << 26,
    loop_threads=256,
    least_team=SIMD_WIDTH,
    least_team_share=8,
    cached_share=32,
    chained_threads=1024,
    chained_visits=1 << 16,
    lone_rows=1024,
    lone_terms=64,
    large_loop=1 << 14,
    unrolled_nodes=768,
    unrolled_terms=9,
    transposing_tile=(32, 8),
    few_rows=4,
    spare_products=(0, 8 << 20),
    matvec_threads=128,
    matvec_columns=4,
    matvec_rows=4,
    staged_depth=2048,
    least_staged_columns=8,
    normalized_share=16,
    narrowest_team=8,
    widest_reusing_team=64,
    side_by_side=4,
    some_rows=32,
    thin_rows=16,
    thin_columns=16,
    thin_simd_groups=(4, 4, 4),
    matmul_tiles=(
        MatmulTile(64, 64, 32, 2, 2, 1),
        MatmulTile(32, 64, 32, 2, 2, 1),
        MatmulTile(32, 32, 64, 2, 2, 1),
    ),
    stage_bytes=8 << 10,
    prefetched_words=4,
    prefetching_tile=32 * 64,
    tensor_tile=MatmulTile(64, 64, 32, 2, 2, 1),
    large_tile=64 * 64,
    tall_tile_depth=2048,
    unsorted_pairs=2,
    thin_pairs=16,
    expert_prefetched_words=0,
    expert_tile_rows=(32, 64),
    few_queries=8,
    attention_threads=256,
    split_threads=128,
    attention_team=32,
    attention_bytes=64,
    grouped_keys=2,
    unsplit_keys=512,
    more_unsplit_keys=0,
    keys_per_split=256,
    most_splits=64,
    most_partials=128,
    prologue_elements=2048,
    split_queries=8,
    grouped_elements=512,
    tiled_head_bytes=1024,
    query_bytes=192,
    attention_tile_bytes=4096,
    tiled_attention_threads=(128, 128),
    recurrence_columns=8,
    recurrence_rows=4,
    recurrence_threads=64,
    recurrence_ahead=2,
)
# 14 to 80 cores.
APPLE_LARGE = replace(APPLE, names=(" Pro", " Max", " Ultra"), cores=32, busy_threads=16384)
# 4 to 6 cores. It comes after the row above, since an A17 Pro is one of these.
APPLE_PHONE = replace(APPLE, names=("Apple A",), cores=5, busy_threads=2560)
APPLE_ROWS = {"base": APPLE, "large": APPLE_LARGE, "phone": APPLE_PHONE}

NVIDIA = replace(
    APPLE,
    names=("NVIDIA",),
    threadgroup_bytes=32 << 10,
    cores=132,
    busy_threads=65536,
    few_rows=2,
    spare_products=(4 << 20, 12 << 20),
    matvec_rows=2,
    staged_depth=4096,
    thin_columns=32,
    thin_simd_groups=(4, 8, 16),
    matmul_tiles=(
        MatmulTile(128, 64, 64, 2, 2, 1),
        MatmulTile(64, 64, 64, 2, 2, 1),
        MatmulTile(32, 64, 64, 2, 2, 1),
        MatmulTile(32, 32, 128, 1, 1, 4),
        MatmulTile(32, 32, 64, 2, 2, 2),
    ),
    stage_bytes=32 << 10,
    prefetched_words=NEVER,
    prefetching_tile=NEVER,
    expert_prefetched_words=NEVER,
    tensor_tile=None,
    split_threads=256,
    attention_team=8,
    attention_bytes=192,
    grouped_keys=1,
    unsplit_keys=192,
    more_unsplit_keys=192,
    keys_per_split=64,
    query_bytes=512,
    attention_tile_bytes=8192,
    tiled_attention_threads=(128, 256),
    recurrence_columns=16,
    recurrence_rows=1,
    recurrence_ahead=4,
)
CPU = replace(
    APPLE,
    names=("CPU",),
    cores=2,
    busy_threads=8,
    widest_team=1,
    few_rows=NEVER,
    matvec_threads=1,
    matvec_columns=16,
    matvec_rows=2,
    staged_depth=64,
    tensor_tile=None,
    few_queries=NEVER,
    attention_threads=1,
    split_threads=1,
    attention_bytes=0,
    grouped_keys=1,
    unsplit_keys=NEVER,
    recurrence_threads=1,
    recurrence_ahead=1,
)
