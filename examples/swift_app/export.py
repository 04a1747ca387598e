"""Writes model.pte, for the Swift example beside this file."""

from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower

import anodize

model = torch.nn.Linear(4, 2, bias=False)
model.weight.data = torch.tensor([[1.0, 1, 1, 1], [1, 2, 3, 4]])

exported = torch.export.export(model, (torch.zeros(1, 4),))
edge = to_edge_transform_and_lower(exported, partitioner=[anodize.AnodizePartitioner(strict=True)])
Path("model.pte").write_bytes(edge.to_executorch().buffer)
