"""Runs a model that torchao quantized to 4 bits by each of the four routes."""

import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn
from torchao.experimental.quant_api import UIntxWeightOnlyConfig
from torchao.quantization import quantize_

import anodize  # defines the operators that the configuration needs

model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 7))
quantize_(model, UIntxWeightOnlyConfig(bitwidth=4, group_size=32))
x = torch.randn(3, 64)
expected = model(x)  # plain PyTorch on the CPU

rows = torch.export.Dim("rows", max=512)
exported = torch.export.export(model, (x,), dynamic_shapes=[{0: rows}])
programs = {
    "out variant": to_edge(exported),
    "delegate": to_edge_transform_and_lower(exported, partitioner=[anodize.AnodizePartitioner()]),
}
results = {}
for route, edge in programs.items():
    method = Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward")
    [results[route]] = method.execute([x])

device = "mps" if torch.backends.mps.is_available() else "cpu"
model, x = model.to(device), x.to(device)
results[f"eager on {device}"] = model(x).cpu()
# Inductor serves as well; this backend needs no C++ compiler.
compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
results[f"compiled on {device}"] = compiled(x).cpu()

for route, result in results.items():
    print(f"{route}: differs by {(result - expected).abs().max():.1e}")
