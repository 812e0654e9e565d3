"""A model that is compiled as a whole. Compiling only its blocks works in the same way."""

import torch
from torch import nn

import comet


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        return x + self.layers(x)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(*(Block() for _ in range(4))).to(device)
optimizer = torch.optim.AdamW(model.parameters())

model = torch.compile(model)
compressor = comet.attach(model)

for _ in range(10):
    x = torch.randn(256, 64, device=device)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x.sin()).backward()
    optimizer.step()
print(compressor.report())
