"""`offload=True` moves saved tensors off the device: to pinned host memory from a GPU, else to a file."""

import torch
from torch import nn

import comet

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [
    layer for _ in range(8) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
]
model = nn.Sequential(*layers).to(device)
x = torch.randn(64 if device == "cuda" else 2, 16, 32, 32, device=device)

compressor = comet.attach(model, offload=True)
for _ in range(10):
    model.zero_grad()
    (model(x) - x).square().mean().backward()
report = compressor.report()
print(report)
