"""WGAN-GP on 8×8 digits, with Adam and five critic steps for each of the generator's."""

import sys
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import nn

import distsgda

torch.manual_seed(0)
images = torch.tensor(load_digits().data) / 8 - 1
generator = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
shown = torch.randn(64, 16)


def loss(x, y, real):
    """The critic, y, raises this, and the generator, x, lowers it."""
    fake = x(torch.randn(len(real), 16))
    between = torch.lerp(real, fake.detach(), torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(y(between).sum(), between, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return y(real).mean() - y(fake).mean() - 10 * penalty


def pictures(x, y):
    return {"samples": (x(shown).view(-1, 1, 8, 8) + 1) / 2}


result = distsgda.train(
    distsgda.Problem(generator, critic, loss, pictures=pictures),
    data=images,
    workers=4,
    algorithm={"name": "alternating", "dual_steps": 5},
    optimizer=partial(torch.optim.Adam, betas=(0.5, 0.9)),
    lr=0.003,
    batch_size=32,
    local_steps=5,
    rounds=int(sys.argv[1]) if len(sys.argv) > 1 else 200,
)
samples = result.x(torch.randn(1000, 16)).detach()
mean_error = (samples.mean(0) - images.mean(0)).abs().mean()
print(f"The mean image is {mean_error:.2f} from the data's, on a scale from -1 to 1.")
print(f"Pixels vary by {samples.std(0).mean():.2f}, and {images.std(0).mean():.2f} in the data.")
