"""The constants of a problem, from which its bounds follow."""

import math
from dataclasses import dataclass

from distsgda.errors import InputError

_ROUNDING = 1 + 1e-12


@dataclass(frozen=True, init=False)
class Constants:
    """Constants of f(x, y; ξ) that hold for every sample, on the whole projected domain.

    With z = (x, y) and H = (∇ₓf, −∇ᵧf). A bound is only as true as these are: derive them, and
    never take them from sampled gradients, which underestimate.

    Args:
        G: At least ‖H‖.
        L: A Lipschitz constant of H.
        Bx: At least ‖x‖.
        By: At least ‖y‖.
        mu: f is mu-strongly convex in x and concave in y: 0 if convex-concave, and −L at worst.
        mu_y: f is mu_y-strongly concave in y. The default is `mu`.
        Gamma: At least ‖H(z; ξ) − H(z; ξ′)‖ for two samples of one worker. The default is 2G.
        M: At least |f|.
        rho: Each empirical primal risk exceeds its minimum by rho·‖x − x_S‖²/2. By default, `mu`.

    Example:
        >>> distsgda.Constants(G=2.0, L=1.0, Bx=3.0, By=4.0, mu=0.5).R
        5.0
    """

    G: float
    L: float
    Bx: float
    By: float
    mu: float
    mu_y: float
    Gamma: float
    M: float
    rho: float

    def __init__(
        self,
        *,
        G: float,
        L: float,
        Bx: float,
        By: float,
        mu: float | None = None,
        mu_y: float | None = None,
        Gamma: float | None = None,
        M: float = math.inf,
        rho: float | None = None,
    ) -> None:
        mu = -L if mu is None else mu
        mu_y = mu if mu_y is None else mu_y
        Gamma = 2 * G if Gamma is None else Gamma
        rho = max(mu, 0.0) if rho is None else rho
        vars(self).update(G=G, L=L, Bx=Bx, By=By, mu=mu, mu_y=mu_y, Gamma=Gamma, M=M, rho=rho)
        self._check()

    @property
    def R(self) -> float:
        """At least ‖z‖."""
        return math.hypot(self.Bx, self.By)

    def _check(self) -> None:
        for name in ("G", "L", "Bx", "By", "Gamma", "rho"):
            if not 0 <= (value := getattr(self, name)) <= 1e60:  # Its powers must not overflow.
                raise InputError(f"The constant {name} must lie between 0 and 1e60, not {value}.")
        if not self.M >= 0:
            raise InputError(f"The constant M must be at least 0, not {self.M}.")
        for name in ("mu", "mu_y"):
            if not abs(value := getattr(self, name)) <= self.L * _ROUNDING:
                raise InputError(
                    f"No function has {name}={value} and L={self.L}: use |{name}| <= L."
                )
