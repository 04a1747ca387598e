"""Lowers one model in float32 and under float16 autocast, and compares the two."""

from typing import NamedTuple

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

import anodize
from anodize.explain import explain


class Outcome(NamedTuple):
    file_bytes: int
    dispatches: int
    similarity: float  # the lowest cosine between a row of the result and eager float32's


@torch.no_grad()
def compare(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> list[Outcome]:
    exported, expected = torch.export.export(model, inputs), model(*inputs)
    outcomes = []
    for autocast in (None, torch.float16):
        partitioner = anodize.AnodizePartitioner(strict=True, autocast=autocast)
        edge = to_edge_transform_and_lower(exported, partitioner=[partitioner])
        data = edge.to_executorch().buffer
        [result] = Runtime.get().load_program(data).load_method("forward").execute(inputs)
        similarity = torch.cosine_similarity(result.double(), expected.double(), dim=-1).min()
        outcomes.append(Outcome(len(data), explain(data).dispatches, float(similarity)))
    return outcomes


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        self.head = nn.Linear(256, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = x + self.body(x)
        with torch.autocast("mps", enabled=False):  # this part stays in float32
            return self.head(features)


if __name__ == "__main__":
    wide, narrow = compare(Classifier(), (torch.randn(1, 256),))
    print(f"float32: {wide}\nfloat16: {narrow}")
