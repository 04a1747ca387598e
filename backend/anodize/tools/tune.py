"""Finds the fastest tiles for this machine's GPU, and stores them in a file.

Each kernel climbs from the tile that it has: it tries the legal ones that are a step away, moves to
any that is faster, and stops when none is. All kernels try a tile in the same run of the file.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any

import torch

from anodize import native
from anodize.errors import InputError
from anodize.kernels.devices import Device
from anodize.kernels.target import PORTABLE
from anodize.kernels.tiling import Tiling
from anodize.replacing import check_is_writable, replace_file, writing
from anodize.tools.trials import Outcome, Slot, Tiles, Trials

Tile = Mapping[str, int]

LEAST_GAIN = 0.03  # a smaller one may be noise
# Relative norm by which a whole method's outputs may move, when only the order of sums changes.
_TOLERANCE = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Macros of which one often has to shrink for another to grow.
_TRADES = [("TEAM", "TURNS"), ("ROWS", "COLUMNS"), ("DOWN", "ACROSS"), ("KEYS", "THREADS")]


@dataclass
class Search:
    label: str
    tiling: Tiling
    first: Tile
    first_seconds: float
    best: Tile
    best_seconds: float
    tried: list[Tile] = field(default_factory=list)
    refused: int = 0  # tiles that failed, or changed the answer

    def next_tile(self, device: Device) -> Tile | None:
        for tile in neighbours(self.best):
            rules = self.tiling.rules(device, **{name.lower(): n for name, n in tile.items()})
            if tile != self.first and tile not in self.tried and all(rules.values()):
                self.tried.append(tile)
                return tile
        return None


def neighbours(tile: Tile) -> Iterator[Tile]:
    for name, number in tile.items():
        steps = {0, 1, 2} - {number} if name == "PREFETCH" else {2 * number, number // 2} - {0}
        yield from ({**tile, name: step} for step in sorted(steps))
    for pair in _TRADES:
        for grown, shrunk in permutations(pair):
            if grown in tile and tile.get(shrunk, 0) > 1:
                yield {**tile, grown: 2 * tile[grown], shrunk: tile[shrunk] // 2}


def tune(
    path: Path, rounds: int = 60, repeats: int = 5, progress: Callable[[str], None] = lambda _: None
) -> list[Search]:
    """The file is replaced only if some tile won, and only by one whose answers were checked."""
    if (gpu := native.device_name()) is None:
        raise InputError("this machine has no Metal device")
    trials = Trials(path, gpu, repeats)
    check_is_writable(path)
    if not trials.calls:
        raise InputError(f"{path} has no tiles to tune: it has no matmul or attention, or is old")
    original = trials.run({})
    if not any(original.seconds.values()):
        raise InputError(f"{gpu} reports no times")
    searches = _searches(trials, original)
    device = PORTABLE.row_for(gpu)
    for number in range(rounds):
        tiles = {slot: t for slot, search in searches.items() if (t := search.next_tile(device))}
        if not tiles:
            break
        progress(f"Round {number + 1}: {len(tiles)} of {len(searches)} kernels")
        for slot, seconds in _checked_times(trials, original, tiles):
            search = searches[slot]
            if seconds is None:
                search.refused += 1
            elif seconds < (1 - LEAST_GAIN) * search.best_seconds:
                search.best, search.best_seconds = tiles[slot], seconds
    if winners := _confirmed(trials, searches):
        tuned = trials.serialize(winners)
        with writing(path):
            if path.read_bytes() != trials.data:
                raise InputError(f"{path} changed while it was being tuned, so nothing was stored")
        replace_file(path, tuned)
    return list(searches.values())


def _searches(trials: Trials, original: Outcome) -> dict[Slot, Search]:
    """A kernel whose tile changes from call to call is left as it is."""
    searches: dict[Slot, Search] = {}
    changing = set()
    for call in trials.calls:
        for index, slot, tile in call.running:
            program = trials.payloads[slot.payload]
            if slot in searches and searches[slot].first != tile:
                changing.add(slot)
            elif text := program.kernels[slot.kernel].tiling:
                label = program.texts[program.dispatches[index].label].decode()
                start = (tile, original.seconds[slot])
                searches.setdefault(slot, Search(label, Tiling.decode(text), *start, *start))
    return {slot: search for slot, search in searches.items() if slot not in changing}


def _checked_times(
    trials: Trials, original: Outcome, tiles: Tiles
) -> Iterator[tuple[Slot, float | None]]:
    """None for a tile that fails or changes the answer, which halving the run finds."""
    if outcome := _run_if_right(trials, original, tiles):
        yield from ((slot, outcome.seconds[slot]) for slot in tiles)
    elif len(tiles) == 1:
        yield next(iter(tiles)), None
    else:
        items = list(tiles.items())
        for half in (items[::2], items[1::2]):
            yield from _checked_times(trials, original, dict(half))


def _run_if_right(trials: Trials, original: Outcome, tiles: Tiles) -> Outcome | None:
    try:
        outcome = trials.run(tiles)
    except native.DelegateError:
        return None
    return outcome if all(map(_agree, outcome.outputs, original.outputs)) else None


def _agree(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor):
        return actual == expected
    if not expected.is_floating_point():
        return actual.equal(expected)
    finite = expected.isfinite()
    error = (actual[finite].double() - expected[finite]).norm()
    is_close = error <= _TOLERANCE[expected.dtype] * expected[finite].double().norm()
    return bool(is_close) and actual.isfinite().equal(finite)


def _confirmed(trials: Trials, searches: Mapping[Slot, Search]) -> Tiles:
    """The best of many times flatters a tile, so the winners are timed again, and together."""
    winners = {slot: s.best for slot, s in searches.items() if s.best != s.first}
    before = trials.run({})
    while winners:
        after = _run_if_right(trials, before, winners)
        kept = {
            slot: tile
            for slot, tile in winners.items()
            if after and after.seconds[slot] < (1 - LEAST_GAIN) * before.seconds[slot]
        }
        if kept == winners:
            break
        winners = kept
    for slot, search in searches.items():
        search.best = winners.get(slot, search.first)
        search.first_seconds = before.seconds[slot]
        search.best_seconds = (after if slot in winners and after else before).seconds[slot]
    return winners


def describe(searches: list[Search]) -> Iterator[str]:
    for search in searches:
        changes = [f"{name}={n}" for name, n in search.best.items() if n != search.first[name]]
        times = f"{search.first_seconds * 1e6:.0f} to {search.best_seconds * 1e6:.0f} µs"
        verdict = f"{' '.join(changes)}, from {times}" if changes else "as it was"
        refused = f", {search.refused} failed or changed the answer" if search.refused else ""
        yield f"{search.label}: {verdict} ({len(search.tried)} tried{refused})"
    won = sum(search.best != search.first for search in searches)
    gpu, tiles = native.device_name(), "one tile" if won == 1 else f"{won} tiles"
    yield f"Stored {tiles} for {gpu}." if won else "No tile was faster. The file is unchanged."
