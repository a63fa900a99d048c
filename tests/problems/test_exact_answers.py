"""The built-in problems' constants and closed forms, against autograd and brute force."""

import numpy as np
import pytest
import torch

from distsgda.data.facts import DataFacts
from distsgda.errors import InputError
from distsgda.problems.auc import auc
from distsgda.problems.exact import Points
from distsgda.problems.projections import project
from distsgda.problems.quadratic import pl_quadratic, quadratic

pytestmark = pytest.mark.filterwarnings("error")
NO_POOLS = np.empty((0, 1, 1))


def auc_with_draws(p, radius, norm):
    def draw(rng, worker, count):
        rows = torch.nn.functional.normalize(torch.from_numpy(rng.normal(size=(count, 2))))
        return norm * rows, torch.from_numpy(rng.integers(2, size=count))

    facts = DataFacts(features=2, positive_rate=p, largest_row_norm=norm, positive_label=1)
    problem = auc(data=facts, radius=radius)
    problem.draw = draw
    return problem


PROBLEMS = {
    "sc-sc": lambda: quadratic(workers=3, dim=1, curvature=1.0),
    "c-c": lambda: quadratic(workers=3, dim=2, mu=0.0, coupling=-2.0, radius=0.5),
    "nc-nc": lambda: quadratic(workers=3, dim=1, mu=-1.0, curvature=0.5),
    "pl": lambda: pl_quadratic(workers=3, dim=1, curvature=0.5),
    "auc": lambda: auc_with_draws(0.2, 1.5, 1.0),
    "auc, long rows": lambda: auc_with_draws(0.7, 0.3, 3.0),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_constants_hold_and_are_nearly_attained(name):
    problem, count, rng = PROBLEMS[name](), 20_000, np.random.default_rng(0)
    constants = problem.constants

    def point(player, domain):
        wide = {k: torch.from_numpy(rng.normal(0, 3, (count, *v.shape))) for k, v in player.items()}
        return torch.vmap(lambda tensors: project(domain, tensors))(wide)

    def flat(*players):
        return torch.cat([t.reshape(count, -1) for p in players for t in p.values()], 1)

    def field(x, y, rows):
        gradients = torch.func.grad_and_value(problem.loss, (0, 1))
        (along_x, along_y), value = torch.vmap(gradients)(x, y, [r[:, None] for r in rows])
        return torch.cat([flat(along_x), -flat(along_y)], 1), value

    x, other_x = (point(problem.x, problem.project_x) for _ in range(2))
    y, other_y = (point(problem.y, problem.project_y) for _ in range(2))
    rows, other_rows = (problem.draw(rng, 2, count) for _ in range(2))
    here, value = field(x, y, rows)
    move, change = flat(other_x, other_y) - flat(x, y), field(other_x, other_y, rows)[0] - here
    apart = move.norm(dim=1) > 1e-6
    move, change = move[apart], change[apart]
    found = {
        "G": here.norm(dim=1),
        "L": change.norm(dim=1) / move.norm(dim=1),
        "Gamma": (field(x, y, other_rows)[0] - here).norm(dim=1),
        "M": value.abs(),
        "Bx": flat(x).norm(dim=1),
        "By": flat(y).norm(dim=1),
    }
    for key, values in found.items():
        assert 0.5 < values.max() / getattr(constants, key) <= 1 + 1e-9, key
    assert ((move * change).sum(1) / move.square().sum(1)).min() >= constants.mu - 1e-9


def test_reference_constants_of_pl_quadratic():
    constants = pl_quadratic(workers=1, dim=1, offset=0, heterogeneity=0, noise=1).constants
    assert 4.0082 <= constants.G < 4.0087 and 2.5005 <= constants.L < 2.501
    assert constants.rho == 0.25


def test_pl_quadratic_is_not_convex_yet_grows_quadratically():
    problem = pl_quadratic(workers=1, dim=1, offset=0, heterogeneity=0)
    x, spacing = np.linspace(-np.pi, np.pi, 2001, retstep=True)
    objective = problem.exact.objective(problem.exact.population[None], np.empty((0, 1, len(x))))
    points = {"w": x[None, :, None]}
    risk = objective(Points(points, points)).upper[0]
    assert np.diff(risk, 2).min() / spacing**2 == pytest.approx(-0.757, abs=1e-3)
    assert (risk >= problem.constants.rho * x**2 / 2).all()


@pytest.mark.parametrize("mu", [1.0, 0.1, 0.0, -0.3, -1.0])
@pytest.mark.parametrize("dim", [1, 2])
def test_least_primal_risk_agrees_with_a_grid(mu, dim):
    rng = np.random.default_rng(dim)
    if dim == 1:
        grid = np.linspace(-1, 1, 4001)[:, None]
    else:
        disc = (np.linspace(0, 1, 81)[:, None] * np.exp(1j * np.linspace(0, 6.2832, 500))).ravel()
        grid = np.stack([disc.real, disc.imag], 1)
    moments = np.hstack([rng.normal(size=(12, 2 * dim)) * rng.random((12, 1)), np.ones((12, 1))])
    moments[0, :-1] = 0
    moments[1, :dim] = 0.2 * moments[1, dim:-1]  # With u parallel to v, the best x is not unique.
    exact = quadratic(workers=1, dim=dim, mu=mu, coupling=0.7).exact
    points = {"w": np.broadcast_to(grid, (12, *grid.shape))}
    found = exact.objective(moments, np.empty((0, 12, len(grid))))(Points(points, points))
    above = found.upper.min(1) - found.minimum[:, 0]
    assert (above > -1e-12).all() and (above < 5e-3).all()


def test_population_objective_agrees_with_monte_carlo():
    rng = np.random.default_rng(0)
    for build in (quadratic, pl_quadratic):
        problem = build(workers=3, curvature=1.0, heterogeneity=2.0)
        x, y = ({"w": torch.from_numpy(rng.uniform(-0.5, 0.5, 4))} for _ in range(2))
        losses = [
            [float(problem.loss(x, y, problem.draw(rng, worker, 2000))) for worker in range(3)]
            for _ in range(30)
        ]
        means = np.mean(losses, 1)
        objective = problem.exact.objective(problem.exact.population[None], NO_POOLS)
        value = objective(Points(*({"w": z["w"].numpy()[None, None]} for z in (x, y)))).value
        assert abs(value.item() - means.mean()) < 3 * means.std() / 30**0.5 < 0.01


@pytest.mark.parametrize(
    ("build", "option", "value"),
    [
        (quadratic, "dim", 0),
        (quadratic, "radius", 0.0),
        (quadratic, "mu", float("nan")),
        (quadratic, "noise", -1.0),
        (pl_quadratic, "mu", 0.0),
        (pl_quadratic, "wiggle", 1.0),
    ],
)
def test_options_out_of_range_are_refused(build, option, value):
    with pytest.raises(InputError, match=f"problem.{option}="):
        build(workers=2, **{option: value})
