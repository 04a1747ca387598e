"""The tile that each matmul kernel prefers on a device. `tile_rules.py` says which are legal."""

from functools import partial
from operator import attrgetter

from anodize.ir import index as ix
from anodize.ir.dtypes import DType
from anodize.ir.formats import CHUNK, LowBit
from anodize.ir.index import Index
from anodize.kernels.choices import (
    all_of,
    any_of,
    first_good,
    power_of_two_above,
    powers_of_two,
    typical,
)
from anodize.kernels.devices import SIMD_WIDTH, Device, MatmulTile
from anodize.kernels.matmul_operands import MatmulOperands, lines_are_adjacent
from anodize.kernels.target import Tile

BLOCK = 8  # the side of the matrices that the GPU multiplies
THIN_TURN = 128  # the depth that a SIMD group of `thin_matmul.metal` takes at a time
_TILES_THAT_HIDE_WAITS = 4  # on one core, if none loads ahead


def matvec_tile(operands: MatmulOperands, one_row: bool, device: Device) -> Tile:
    """A small matrix is spread thin, so that the whole GPU shares it; a large one reuses inputs."""
    rows = min(device.matvec_rows, power_of_two_above(ix.high(operands.matmul.rows)))
    rows = 1 if one_row else rows
    team_columns, team = _matvec_team(operands, rows, device)
    sharing = team * device.least_staged_columns // team_columns
    threads = ix.minimum(ix.maximum(device.matvec_threads, sharing), device.widest_team)

    staged: Index = device.staged_depth
    if operands.step.normalization is not None:
        staged = ix.minimum(staged, threads * device.normalized_share)
    room = staged // operands.chunk_length // rows // team
    turns = ix.maximum(ix.minimum(room, ix.ceil_divide(typical(operands.chunks), team)), 1)
    return {"ROWS": rows, "COLUMNS": team_columns, "TEAM": team, "THREADS": threads, "TURNS": turns}


def _matvec_team(operands: MatmulOperands, rows: int, device: Device) -> tuple[Index, Index]:
    """How many columns a team takes, and how many threads it has."""
    columns = typical(operands.columns) * operands.matvec_batch
    chunks = typical(operands.chunks)
    staged = device.staged_depth // operands.chunk_length // rows
    teams = powers_of_two(1, min(device.widest_team, device.matvec_threads, staged))

    def has_work(team: int) -> Index:
        is_narrow = team <= device.narrowest_team
        is_busy = _is_busy(device, working=chunks, idle=-chunks % team)
        idling_is_free = ix.at_most(columns * team, 2 * device.busy_threads)
        return all_of(ix.less(team, 2 * chunks), any_of(int(is_narrow), is_busy, idling_is_free))

    def fills_gpu(team_columns: Index, team: Index) -> Index:
        return ix.at_most(device.busy_threads * team_columns, columns * team)

    def is_plenty(team_columns: Index, team: int) -> Index:
        """A narrower team has less to exchange, but some threads to spare hide latency."""
        return all_of(int(team > device.narrowest_team), fills_gpu(team_columns, 2 * team // 3))

    widest = first_good(teams[::-1], has_work)
    reusing = ix.minimum(widest, device.widest_reusing_team)
    # Four rows' statistics and squares leave registers for the sums of only two columns.
    is_crowded = rows >= 4 and operands.has_two_norms
    options = powers_of_two(2, 2 if is_crowded else device.matvec_columns)[::-1]
    team_columns = first_good(options, lambda n: fills_gpu(n, reusing))
    widest = ix.select(ix.less(2, team_columns), reusing, widest)
    narrowest = first_good(teams, lambda n: all_of(has_work(n), is_plenty(team_columns, n)))
    return team_columns, ix.minimum(widest, narrowest)


def thin_tile(operands: MatmulOperands, device: Device) -> Tile:
    """The depth is shared among more SIMD groups where the columns alone leave the GPU idle."""
    matmul, is_packed = operands.matmul, operands.weights.format.is_packed
    # A decoder verifies drafts far more often than it reads a short prompt, and a second block of
    # rows costs registers even where it is skipped. Dense weights are too dear to read again.
    suited_rows = ix.low(matmul.rows) if is_packed else ix.high(matmul.rows)
    rows = BLOCK if suited_rows <= BLOCK else device.thin_rows
    widest = device.thin_columns if is_packed else BLOCK
    turns = ix.ceil_divide(typical(matmul.depth), THIN_TURN)
    least, usual, most = device.thin_simd_groups

    def fills_gpu(columns: int, deep: Index) -> Index:
        lanes = typical(operands.columns) * typical(matmul.batch) * SIMD_WIDTH * deep
        return ix.at_most(device.busy_threads * columns, lanes)

    def is_deep_enough(deep: int) -> Index:
        columns = widest if deep < usual else widest // 2
        is_plenty = all_of(int(deep >= least), fills_gpu(columns, deep))
        more_would_idle = all_of(int(2 * deep >= least), ix.at_most(deep, -turns % (2 * deep)))
        is_fair = all_of(more_would_idle, fills_gpu(BLOCK, deep))
        return any_of(ix.at_most(turns, deep), is_plenty, is_fair)

    def suits(columns: int) -> Index:
        return all_of(fills_gpu(columns, deep), ix.at_most(columns * deep, widest * usual))

    deep = first_good(powers_of_two(1, most if rows == BLOCK else usual), is_deep_enough)
    columns = first_good(powers_of_two(BLOCK, widest)[::-1], suits)
    return {"ROWS": rows, "COLUMNS": columns, "DEEP": deep}


def matmul_tile(operands: MatmulOperands, device: Device) -> Tile:
    matmul = operands.matmul
    tiles = [_fitted(tile, operands) for tile in device.matmul_tiles]
    stage_bytes = partial(_stage_bytes, matmul.staged_type)
    tiles = [tile for tile in tiles if stage_bytes(tile) <= device.stage_bytes] or tiles[-1:]
    is_packed = int(operands.weights.format.is_packed)

    def count(tile: MatmulTile) -> Index:
        down = ix.ceil_divide(typical(matmul.rows), tile.rows)
        across = ix.ceil_divide(typical(operands.columns), tile.columns)
        return typical(matmul.batch) * down * across

    def fills_cores_twice(tile: MatmulTile) -> Index:
        return _is_busy(device, working=count(tile), idle=2 * device.cores - count(tile))

    def suits(tile: MatmulTile) -> Index:
        """It is not mostly padding, and it gives the GPU's cores about equal work."""
        has_rows = ix.at_most(tile.rows, 2 * typical(matmul.rows))
        if tile.rows * tile.columns > device.prefetching_tile:
            # It halves the dequantizing, and only a core's other tiles hide its waits.
            is_tall = ix.at_most(2 * tile.rows, typical(matmul.rows))
            has_company = ix.at_most(_TILES_THAT_HIDE_WAITS * device.cores, count(tile))
            return all_of(is_packed * matmul.total_type.is_float, is_tall, has_company)
        if tile.rows > tile.columns:  # a tall tile pays only by sharing much dequantization
            is_deep = ix.at_most(device.tall_tile_depth, typical(matmul.depth))
            return all_of(has_rows, is_deep, is_packed, fills_cores_twice(tile))
        has_depth = ix.at_most(tile.depth * (tile.deep - 1), typical(matmul.depth))
        is_even = _is_busy(device, working=count(tile), idle=-count(tile) % device.cores)
        return all_of(has_rows, has_depth, any_of(is_even, fills_cores_twice(tile)))

    def prefetch(tile: MatmulTile) -> Index:
        """With two large tiles to a core, each hides the other's wait for its few codes."""
        is_large = int(tile.rows * tile.columns >= device.large_tile)
        is_wide = is_packed and _chunk_words(operands) > device.prefetched_words
        if is_wide or tile.rows * tile.columns > device.prefetching_tile:
            return 0
        return 2 - all_of(is_packed, is_large, fills_cores_twice(tile))

    sizes = {n.upper(): first_good(tiles, suits, attrgetter(n)) for n in MatmulTile._fields}
    return sizes | {"PREFETCH": first_good(tiles, suits, prefetch)}


def _chunk_words(operands: MatmulOperands) -> int:
    """One for each bit of a code, and one more if the chunk has several scales."""
    format, codes = operands.weights.format, operands.weights.parts[0]
    depth = max(ix.high(operands.weights.shape[-1]), 1)
    has_short_runs = isinstance(format, LowBit) and format.run < CHUNK
    return 8 * codes.dtype.size * ix.high(codes.shape[-1]) // depth + has_short_runs


def _stage_bytes(staged: DType, tile: MatmulTile) -> int:
    return (tile.rows + tile.columns) * tile.depth * staged.size


def _is_busy(device: Device, working: Index, idle: Index) -> Index:
    return ix.at_most(100 * idle, device.idle_percent * working)


def _fitted(tile: MatmulTile, operands: MatmulOperands) -> MatmulTile:
    """A stage is shallower if its elements are wide, or each take a load and so a register."""
    depth = max(tile.depth * 2 // operands.matmul.staged_type.size, 32)
    if lines_are_adjacent(operands.weights, operands.planning.placement.inlined):
        depth = min(depth, 32 * tile.deep)
    return tile._replace(depth=depth, deep=min(tile.deep, depth // 32))
