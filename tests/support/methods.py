"""Federated methods written as round hooks, with no change to the trainer."""

import torch

from distsgda import Algorithm, HookState, RoundHook


class WithHook(Algorithm):
    """Plain SGDA steps, and one hook."""

    def __init__(self, hook):
        self.hook = hook

    def step(self, z, state, step):
        return step.move(z, step.field(z)), state

    def hooks(self):
        return [self.hook]


class ServerStep(RoundHook):
    """z ← z⁰ + s·(Wz − z⁰)."""

    def __init__(self, size):
        self.size, self.state = size, {"before": HookState()}

    def before_steps(self, round):
        round.state["before"].copy_(round.state["z"])

    def after_mixing(self, round):
        round.state["z"].lerp_(round.state["before"], 1 - self.size)


class ClientSampling(RoundHook):
    """The server averages the models of `count` workers, which are drawn in each round."""

    sends_models = False

    def __init__(self, count):
        self.count = count

    def after_mixing(self, round):
        places = round.uniform(round.worker_count).argsort().argsort()
        drawn = places[:, round.workers, None] < self.count
        z = round.state["z"]
        z.copy_(round.mean(z * drawn) * (round.worker_count / self.count))


class RobustAveraging(RoundHook):
    """DRFA's parts: weights over the workers, a draw by them, and a snapshot within the round.

    The weights follow each worker's squared gradient at the averaged snapshot.
    """

    sends_models = False

    def __init__(self, workers, local_steps):
        self.local_steps = local_steps
        self.state = {
            "weights": HookState(workers, start=1 / workers),
            "chosen_step": HookState(1, in_steps=True),
            "snapshot": HookState(start="model", in_steps=True),
            "score": HookState(1, in_steps=True),
        }

    def before_steps(self, round):
        round.state["chosen_step"].copy_((round.uniform(1)[..., None] * self.local_steps).floor())

    def local_step(self, z, state, step, take):
        moved, place = take(step), step.index % self.local_steps
        size = sum(part.square().sum() for part in step.field(state["snapshot"]).tensors())
        is_chosen = place == state["chosen_step"][0]
        snapshot = moved.map(lambda new, old: torch.where(is_chosen, new, old), state["snapshot"])
        return moved, {"snapshot": snapshot, "score": torch.where(place == 0, size, state["score"])}

    def after_mixing(self, round):
        state, count = round.state, round.worker_count
        own = torch.eye(count)[round.workers].to(state["z"])
        race = -round.uniform(1 + count)[:, None, 1:].log() / state["weights"]
        drawn = (race.argmin(-1) == round.workers)[..., None]
        for name in ("z", "snapshot"):
            state[name].copy_(count * round.mean(state[name] * drawn))
        state["weights"].mul_((0.1 * round.mean(state["score"] * own)).exp())
        state["weights"].div_(state["weights"].sum(-1, keepdim=True))


class HybridTracking(RoundHook):
    """DM-HSGD, with one local step: v ← W(v + g − g_old), and then z ← W(z − ηv)."""

    def __init__(self, beta):
        self.beta = beta
        self.state = {name: HookState(in_steps=True) for name in ("g", "v")}
        self.state["old_z"] = HookState(start="model", in_steps=True)

    def local_step(self, z, state, step, take):
        memory = (1 - self.beta) * (step.index > 0).to(step.lr.tensors()[0])
        g = step.field(z) + (state["g"] - step.field(state["old_z"])) * memory
        return z, {"g": g, "v": state["v"] + g - state["g"], "old_z": z}

    def before_mixing(self, round):
        z, v = round.state["z"], round.state["v"]
        v.copy_(round.mix(v))
        z -= v * z.new_tensor(round.rates()[0])[round.is_dual.long()]
