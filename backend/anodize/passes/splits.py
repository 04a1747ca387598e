"""Rewrites splits as slices, where a dynamic size is at stake.

    a, b = x.split([2, 3], dim)    ->    a, b = x.narrow(dim, 0, 2), x.narrow(dim, 2, 3)

ExecuTorch's verifier takes `len()` of a split's first result. That silently fixes a dynamic first
dimension at its example size, for the whole program.
"""

import itertools
from collections.abc import Sequence

import torch
from torch.export import ExportedProgram, default_decompositions
from torch.fx import Node

aten = torch.ops.aten

_SPLITS = (
    *(aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, aten.tensor_split),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes, aten.unsafe_chunk),
    *(aten.hsplit, aten.vsplit, aten.dsplit),
)
_MADE_OF_SPLITS = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu, aten.lstm_cell, aten.gru_cell)


def slice_dynamic_splits(program: ExportedProgram) -> ExportedProgram:
    if not program.range_constraints or not any(map(_is_at_risk, program.graph.nodes)):
        return program
    table = {
        overload: function
        for overload, function in default_decompositions().items()
        if overload.overloadpacket in (*_SPLITS, *_MADE_OF_SPLITS)
    }
    return program.run_decompositions(table | {aten.split_with_sizes.default: _slices})


def _is_at_risk(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _SPLITS:
        return any(isinstance(n, torch.SymInt) for part in node.meta["val"] for n in part.shape[:1])
    return packet in _MADE_OF_SPLITS


def _slices(x: torch.Tensor, lengths: Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    bounds = itertools.accumulate(lengths, initial=0)
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise(bounds)]
