"""Gradient checkpointing keeps only each region's input, and comet compresses those."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(32, 128)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
            for _ in range(4)
        )

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x


model = Network()
optimizer = torch.optim.AdamW(model.parameters())
compressor = comet.attach(model)

for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(256, 32)).square().mean().backward()
    optimizer.step()
print(compressor.report())
