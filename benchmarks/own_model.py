"""A user's own networks, through `distsgda.train` or in the plain loop of the yardstick.

python -m benchmarks.own_model mlp distsgda
"""

import argparse
import json
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from benchmarks.yardsticks import plain_torch

ROWS, LR = 8192, 0.01


def mlp(width: int) -> tuple[nn.Module, nn.Module, tuple[int, ...]]:
    """A classifier, and an adversary that moves its inputs."""
    classifier = nn.Sequential(nn.Linear(20, width), nn.ReLU(), nn.Linear(width, 1))
    adversary = nn.Sequential(nn.Linear(20, width), nn.ReLU(), nn.Linear(width, 20), nn.Tanh())
    return classifier, adversary, (20,)


def conv(width: int) -> tuple[nn.Module, nn.Module, tuple[int, ...]]:
    classifier = nn.Sequential(
        *(nn.Conv2d(1, width // 2, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(width // 2, width, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(width * 7 * 7, 1)),
    )
    adversary = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1), nn.Tanh()
    )
    return classifier, adversary, (1, 28, 28)


def loss(classifier: nn.Module, adversary: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    rows, signs = batch
    return softplus(-signs * classifier(rows + 0.1 * adversary(rows)).squeeze(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["mlp", "conv"])
    parser.add_argument("trainer", choices=["distsgda", "plain"])
    defaults = {"workers": 8, "samples": 500, "batch": 16, "local-steps": 10, "rounds": 100}
    for option, default in (defaults | {"width": 32}).items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--dropout", type=float, default=0.0)
    args = parser.parse_args(namespace=argparse.Namespace(mixing="complete", device="cpu"))

    def build(width: int) -> tuple[nn.Module, nn.Module, tuple[int, ...]]:
        x, y, shape = {"mlp": mlp, "conv": conv}[args.model](width)
        for network in (x, y) if args.dropout else ():
            network.insert(2, nn.Dropout(args.dropout))
        return x, y, shape

    torch.manual_seed(0)
    x, y, shape = build(args.width)
    rows = torch.randn(max(ROWS, args.workers * (args.samples + 1)), *shape)
    data = rows, rows.flatten(1)[:, :5].sum(1).sign()

    if args.trainer == "distsgda":
        import distsgda

        sizes = {"samples_per_worker": args.samples, "batch_size": args.batch}
        sizes |= {key: getattr(args, key) for key in ("workers", "local_steps", "rounds")}
        distsgda.train(distsgda.Problem(x, y, loss), data=data, lr=LR, **sizes)
        return

    class Model(nn.Module):
        lr = LR

        def __init__(self, data: object) -> None:
            super().__init__()
            self.primal, self.dual, _ = build(args.width)

        def forward(self, rows: Tensor, signs: Tensor) -> Tensor:
            return loss(self.primal, self.dual, (rows, signs))

    workers, run_round = plain_torch.in_one_process(Model, data, args)
    run_round(0)
    began = time.perf_counter()
    for round in range(1, args.rounds + 1):
        run_round(round)
    steps = 2 * workers * args.local_steps * args.rounds
    print(json.dumps({"steps_per_second": steps / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
