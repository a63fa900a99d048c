"""Log F1, which is no mean over rows, in a callback, and stop once it no longer rises."""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from torch import nn

import distsgda

images, digits = load_digits(return_X_y=True)
rows, labels = torch.tensor(images / 16).float(), torch.tensor(digits)
held_rows, held_labels = rows[1400:], labels[1400:]


def loss(x, y, batch):
    return nn.functional.cross_entropy(x(batch[0]), batch[1])


@torch.no_grad()
def f1_of(model):
    return f1_score(held_labels, model.x.eval()(held_rows).argmax(1), average="macro")


def log_f1(now):
    now.log("f1/validation", [f1_of(now.model(replicate)) for replicate in range(now.replicates)])


torch.manual_seed(0)
network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
result = distsgda.train(
    distsgda.Problem(network, {}, loss),
    data=(rows[:1400], labels[:1400]),
    workers=4,
    lr=0.5,
    rounds=500,
    eval_every=5,
    callbacks=[log_f1, distsgda.EarlyStopping("f1/validation", patience=3)],
)
print(f"F1 on S: {f1_of(result.model()):.3f}, and on S′: {f1_of(result.model(shadow=True)):.3f}")
