"""Datasets with random transforms, and a problem to train on them."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset

from distsgda import Problem


class Plain(Dataset):
    """Pairs of four features and a label, which follow from the row's number."""

    def __init__(self, count=40, first=0):
        self.count, self.first = count, first

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        row += self.first
        return np.sin(row * np.arange(1.0, 5.0)) + row % 2, row % 2


class Augmented(Plain):
    """The same, with noise from the generators of torch, NumPy and Python."""

    def __getitem__(self, row):
        features, label = super().__getitem__(row)
        noise = torch.randn(4).numpy() + np.random.rand(4) + random.random()
        return features + 0.1 * noise, label


def regression():
    """Least squares against a perturbation of the weights."""

    def loss(x, y, batch):
        features, labels = batch
        return (features @ (x["w"] + y["v"]) - labels).square().mean() - 20 * y["v"].square().sum()

    return Problem(
        {"w": torch.zeros(4)},
        {"v": torch.zeros(4)},
        loss,
        scores=lambda x, batch: (batch[0] @ x["w"], batch[1]),
    )
