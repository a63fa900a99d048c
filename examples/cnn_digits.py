"""A PyTorch recipe as it is: a CNN with dropout, augmentation, AdamW, cosine and early stopping."""

import sys
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

import distsgda

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images).float().unsqueeze(1) / 16, torch.tensor(digits.target)
train, validation, test = torch.randperm(len(labels)).split([1197, 300, 300])


class Shifted(Dataset):
    def __len__(self):
        return len(train)

    def __getitem__(self, index):  # Drawn anew at each use, and alike for twins.
        shift = torch.randint(-1, 2, [2]).tolist()
        return images[train[index]].roll(shift, (1, 2)), labels[train[index]]


def accuracy(x, y, batch):
    return {"accuracy": (x(batch[0]).argmax(1) == batch[1]).float().mean()}


network = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
    *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.25), nn.Linear(512, 10)),
)
problem = distsgda.Problem(
    network, {}, lambda x, y, batch: cross_entropy(x(batch[0]), batch[1]), metrics=accuracy
)
result = distsgda.train(
    problem,
    data=Shifted(),
    validation_data=TensorDataset(images[validation], labels[validation]),
    test_data=TensorDataset(images[test], labels[test]),
    workers=4,
    rounds=int(sys.argv[1]) if len(sys.argv) > 1 else 100,
    batch_size=32,
    sampling="epochs",
    optimizer=partial(torch.optim.AdamW, weight_decay=0.01),
    lr=5e-3,
    schedule={"name": "cosine", "warmup": 2},
    clip_norm=1.0,
    callbacks=[distsgda.EarlyStopping("accuracy/validation", patience=8)],
)
guess, twins_guess = (
    result.model(shadow=s).x.eval()(images[test]).argmax(1) for s in (False, True)
)
print(f"The twins disagree on {(guess != twins_guess).sum()} of {len(test)} test images.")
