"""Yardstick: paired Local-SGDA as a careful PyTorch user would write it.

Under torchrun each process is one worker and the second half of the ranks is the shadow
group. As a plain process it loops over `--workers` workers and their twins. One backward
pass serves both players, models are averaged as one flat vector, and the distance between
the twins is measured every round.

    torchrun --standalone --nproc-per-node 8 plain_torch.py auc DATA --mixing ring
    python plain_torch.py gan DATA --workers 4 --batch 64
"""

import argparse
import gzip
import json
import os
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import normalize
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class Auc(nn.Module):
    lr = 0.1

    def __init__(self, data):
        super().__init__()
        self.p = float(data[1].mean())
        self.primal = nn.ParameterList([torch.zeros(data[0].shape[1]), torch.zeros(2)])
        self.dual = nn.ParameterList([torch.zeros(1)])

    @staticmethod
    def load(root):
        features, labels = load_svmlight_file(str(root / "w5a"))
        dense = normalize(features).toarray()
        return torch.tensor(dense).float(), torch.tensor(labels > 0).float()

    def forward(self, features, positive):
        (w, (a, b)), (alpha,), p = self.primal, self.dual, self.p
        h, up, down = features @ w, (1 - p) * positive, p * (1 - positive)
        loss = up * (h - a) ** 2 + down * (h - b) ** 2 + 2 * (1 + alpha) * (down - up) * h
        return (loss - p * (1 - p) * alpha**2).mean()


class Gan(nn.Module):
    lr = 2e-4

    def __init__(self, data):
        super().__init__()
        self.primal = nn.Sequential(*self.mlp(128, 256, 512, 1024, 784), nn.Tanh())
        self.dual = nn.Sequential(*self.mlp(784, 1024, 512, 256, 1))

    @staticmethod
    def mlp(*widths):
        pairs = [(nn.Linear(a, b), nn.LeakyReLU(0.2)) for a, b in pairwise(widths)]
        return [layer for pair in pairs for layer in pair][:-1]

    @staticmethod
    def load(root):
        raw = gzip.decompress((root / "mnist/train-images-idx3-ubyte.gz").read_bytes())
        pixels = torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=16)
        return (pixels.view(-1, 784) / 127.5 - 1,)

    def forward(self, images):
        fakes = self.primal(torch.randn(len(images), 128, device=images.device))
        real, fake = self.dual(torch.cat([images, fakes])).chunk(2)
        return -softplus(-real).mean() - softplus(fake).mean()


class Worker:
    def __init__(self, problem, data, index, twin, args):
        torch.manual_seed(0)
        self.model, self.args, self.index = problem(data).to(args.device), args, index
        order = torch.randperm(len(data[0]))
        rows = order[index * args.samples : (index + 1) * args.samples]
        if twin:
            rows[0] = order[-1 - index]
        self.shard = [column[rows] for column in data]
        groups = [
            {"params": self.model.primal.parameters()},
            {"params": self.model.dual.parameters(), "maximize": True},
        ]
        self.optimizer = torch.optim.SGD(groups, lr=problem.lr)

    def local_round(self, round_):
        args = self.args
        generators = [torch.default_generator, *torch.cuda.default_generators]
        for generator in generators:
            generator.manual_seed(round_ * 4096 + self.index)
        for rows in torch.randint(args.samples, (args.local_steps, args.batch), device=args.device):
            self.optimizer.zero_grad()
            self.model(*(column[rows] for column in self.shard)).backward()
            self.optimizer.step()
        return parameters_to_vector(self.model.parameters()).detach()

    def assign(self, vector):
        vector_to_parameters(vector, self.model.parameters())


def in_one_process(problem, data, args):
    m = args.workers
    sides = [[Worker(problem, data, i, twin, args) for i in range(m)] for twin in (0, 1)]

    def run_round(round_):
        means = []
        for side in sides:
            stack = torch.stack([worker.local_round(round_) for worker in side])
            means.append(stack.mean(0))
            for i, worker in enumerate(side):
                if args.mixing == "ring":
                    worker.assign((stack[i - 1] + stack[i] + stack[(i + 1) % m]) / 3)
                else:
                    worker.assign(means[-1].clone())
        return (means[0] - means[1]).norm()

    return m, run_round


def across_processes(problem, data, args):
    dist.init_process_group("gloo")
    m = dist.get_world_size() // 2
    twin, i = divmod(dist.get_rank(), m)
    group = [dist.new_group(range(side * m, side * m + m)) for side in (0, 1)][twin]
    peers = [twin * m + (i + offset) % m for offset in (-1, 1)]
    worker = Worker(problem, data, i, twin, args)

    def run_round(round_):
        z = worker.local_round(round_)
        if args.mixing == "ring":
            inbox = [torch.empty_like(z) for _ in peers]
            pending = [dist.isend(z, peer) for peer in peers]
            pending += [dist.irecv(box, peer) for box, peer in zip(inbox, peers, strict=True)]
            for request in pending:
                request.wait()
            z = (z + inbox[0] + inbox[1]) / 3
            mean = z / m
            dist.reduce(mean, twin * m, group=group)
        else:
            dist.all_reduce(z, group=group)
            mean = z = z / m
        worker.assign(z)
        other = torch.zeros_like(z) if i == 0 else mean
        if i == 0:
            dist.send(mean, 0) if twin else dist.recv(other, m)
        return (mean - other).norm()

    return m, run_round


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["auc", "gan"])
    parser.add_argument("root", type=Path)
    parser.add_argument("--mixing", choices=["complete", "ring"], default="complete")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--local-steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    problem = {"auc": Auc, "gan": Gan}[args.problem]
    layout = across_processes if "RANK" in os.environ else in_one_process
    data = [column.to(args.device) for column in problem.load(args.root)]
    m, run_round = layout(problem, data, args)
    float(run_round(0))
    start = time.perf_counter()
    for round_ in range(1, args.rounds + 1):
        stability = run_round(round_)
    stability = float(stability)  # Waits for a GPU.
    seconds = time.perf_counter() - start

    if os.environ.get("RANK", "0") == "0":
        steps = 2 * m * args.local_steps * args.rounds
        print(json.dumps({"steps_per_second": steps / seconds, "stability": stability}))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
