"""Algorithm 1 on the AUC problem in plain NumPy, sharing no code with the product."""

import numpy as np

MASK = 2**64 - 1
SAMPLES_STREAM = 1


def splitmix(*coordinates):
    state = 0
    for coordinate in coordinates:
        state = (state + (coordinate + 1) * 0x9E3779B97F4A7C15) & MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & MASK
        state ^= state >> 31
    return state


def drawn(seed, replicate, worker, sample, size):
    return int((splitmix(seed, SAMPLES_STREAM, replicate, worker, sample) >> 12) / 2**52 * size)


def mixing_matrix(name, m):
    if name == "complete":
        return np.full((m, m), 1 / m)
    height = max(h for h in range(1, int(m**0.5) + 1) if m % h == 0)
    width = m // height
    linked = {
        "ring": lambda i, j: (i - j) % m in (1, m - 1),
        "star": lambda i, j: 0 in (i, j),
        "exponential": lambda i, j: {(i - j) % m, (j - i) % m} & {2**k for k in range(m)},
        "meshgrid": lambda i, j: abs(i // width - j // width) + abs(i % width - j % width) == 1,
    }[name]
    edges = np.array([[i != j and bool(linked(i, j)) for j in range(m)] for i in range(m)])
    degrees = edges.sum(1)
    weights = edges / (1 + np.maximum.outer(degrees, degrees))
    return weights + np.diag(1 - weights.sum(1))


def field(z, row, positive, p):
    """(∇ₓf, −∇ᵧf) at z = (w, a, b, α), derived by hand."""
    (a, b, alpha), h = z[-3:], z[:-3] @ row
    up, down = (1 - p) * positive, p * (1 - positive)
    by_h = 2 * up * (h - a) + 2 * down * (h - b) + 2 * (1 + alpha) * (down - up)
    by_alpha = 2 * (down - up) * h - 2 * p * (1 - p) * alpha
    return np.array([*by_h * row, -2 * up * (h - a), -2 * down * (h - b), -by_alpha])


def projected(z, radius):
    w = z[:-3] / max(1, np.linalg.norm(z[:-3]) / radius)
    return np.array([*w, *z[-3:-1].clip(-radius, radius), z[-1].clip(-2 * radius, 2 * radius)])


def run(shards, matrix, p, rates, batch, seed, replicate, radius=None):
    """The models before and after each round's mixing, and the running average of iterates.

    `rates` is [rounds, local steps, 2].
    """
    m, size = len(shards), shards[0][0].shape[1] + 3
    z, total, before, after = np.zeros((m, size)), np.zeros(size), [], []
    for step, (lr, lr_dual) in enumerate(rates.reshape(-1, 2)):
        total += z.mean(0)
        for i, (rows, labels) in enumerate(shards):
            picks = range(len(rows))
            if batch != "full":
                picks = [
                    drawn(seed, replicate, i, step * batch + b, len(rows)) for b in range(batch)
                ]
            direction = np.mean([field(z[i], rows[j], labels[j], p) for j in picks], 0)
            z[i] -= np.append(np.full(size - 1, lr), lr_dual) * direction
            z[i] = projected(z[i], radius) if radius else z[i]
        if (step + 1) % rates.shape[1] == 0:
            before.append(z)
            z = matrix @ z
            after.append(z.copy())
    return np.array(before), np.array(after), total / (step + 1)


def metrics(main, shadow):
    (before, after, _), twins = main, shadow[1]
    gap, norm = after.mean(1) - twins.mean(1), lambda v: np.linalg.norm(v, axis=-1)
    return {
        "stability/argument": norm(gap),
        "stability/primal": norm(gap[:, :-1]),
        "stability/dual": abs(gap[:, -1]),
        "stability/squared": norm(gap) ** 2,
        "stability/layer/x.w": norm(gap[:, :-3]),
        "stability/layer/x.b": abs(gap[:, -2]),
        "stability/worker": norm(after - twins).mean(1),
        "consensus": norm(before - before.mean(1, keepdims=True)).mean(1),
        "distance_from_start": norm(after.mean(1)),
    }
