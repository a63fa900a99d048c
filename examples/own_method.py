"""A federated method as a round hook: SGDA with a server step, z ← z⁰ + s·(Wz − z⁰).

python examples/own_method.py
"""

import distsgda


class ServerStep(distsgda.RoundHook):
    def __init__(self, size):
        self.size = size
        self.state = {"before": distsgda.HookState()}  # Shaped like z, and part of each checkpoint.

    def before_steps(self, round):
        round.state["before"].copy_(round.state["z"])

    def after_mixing(self, round):
        round.state["z"].lerp_(round.state["before"], 1 - self.size)


class FSGDA(distsgda.Algorithm):
    def __init__(self, server_lr: float = 2.0):
        self.server_lr = server_lr

    def step(self, z, state, step):
        return step.move(z, step.field(z)), state

    def hooks(self):
        return [ServerStep(self.server_lr)]


if __name__ == "__main__":
    distsgda.train("auc", algorithm=FSGDA(), rounds=50)
