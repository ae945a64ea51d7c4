"""Newton's method on the sites' sums, which names collinearity, separation and no convergence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from fedcontract.escaping import printable
from fedcontract.types.parts import Array

# A matrix of information that is worse than this is computed again, in a better basis.
_WORST_CONDITION = 1e6
# Terms are collinear if they cancel to this share of their size, which is near the rounding's.
_CANCELLED = 1e-14
_FINAL_STEP, _NOTICEABLE_STEP, _LONGEST_STEP = 1e-10, 1e-6, 5.0
_MOST_HALVINGS = 20

# From a basis and coefficients in it, to the sums `deviance`, `score`, `information` and `weight`.
Evaluate = Callable[[Array, Array], Mapping[str, Array]]


class FitError(ValueError):
    """A model has no single finite estimate, or it was not found. `terms` names those at fault."""

    def __init__(self, message: str, terms: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.terms = tuple(terms)


@attrs.frozen(eq=False)
class Terms:
    """A model's columns: their names, their root mean squares, and what the sites subtract."""

    names: Sequence[str]
    sizes: Array
    center: Array
    has_intercept: bool = False
    within: str = "in the rows that the model uses"

    def uncentered(self, directions: Array) -> Array:
        """Coefficients of the columns as they are, from those of the centred ones."""
        moved = directions.copy()
        if self.has_intercept:
            moved[0] -= self.center @ directions
        return moved

    def involved(self, shares: Array) -> list[str]:
        return [x for x, on in zip(self.names, shares > 1e-4 * shares.max(), strict=True) if on]


@attrs.frozen(eq=False)
class Solution:
    """The estimates, the sums at the start and at the end, and the steps between them."""

    params: Array
    basis: Array
    first: Mapping[str, Array]
    last: Mapping[str, Array]
    iterations: int

    def covariance(self, middle: Array | None = None) -> Array:
        """The inverse of the information, or its sandwich around a matrix in the same basis."""
        side = _solved(self.last["information"], self.basis.T).T
        product = side @ self.basis.T if middle is None else side @ middle @ side.T
        return np.asarray((product + product.T) / 2)


def check_maxiter(maxiter: int) -> None:
    if type(maxiter) is not int or maxiter < 1:
        raise ValueError(f"maxiter must be a whole number from 1 up, but is {maxiter!r:.100}.")


def solve(
    evaluate: Evaluate, terms: Terms, *, maxiter: int = 100, is_linear: bool = False
) -> Solution:
    """Minimise a convex deviance, starting from zero.

    Solving the normal equations squares the condition number, which loses every digit of a term
    such as `year ** 3`. So the sites are sent a basis in which the information is nearly the
    identity, and the result is as exact as one from a QR decomposition.
    """
    basis: Array = np.eye(len(terms.names))
    point: Array = np.zeros(len(terms.names))
    sums = evaluate(basis, point)
    spreads = np.sqrt(np.maximum(np.diag(sums["information"]), 0) / sums["weight"])
    while True:
        change, is_needed = _whitening(sums["information"])
        _refuse_collinear(terms, basis @ change * np.sqrt(sums["weight"]), spreads)
        if not is_needed:
            break
        basis = basis @ change
        sums = evaluate(basis, point)

    first, gain = sums, np.inf
    # Steps are measured by how far they move a typical row's linear predictor.
    ruler = np.linalg.cholesky(first["information"] / first["weight"]).T
    negligible = 1e-12 * min(first["deviance"], first["weight"])
    for iteration in range(maxiter + 1):
        step = _solved(sums["information"], sums["score"])
        gain, last_gain = float(step @ sums["score"]), gain
        length = np.linalg.norm(ruler @ step) / (1 + np.linalg.norm(ruler @ point))
        # Near a finite optimum the gain falls quadratically, until rounding stops it.
        has_stalled = last_gain / 10 < gain < negligible
        if iteration > 0 if is_linear else length < _FINAL_STEP or has_stalled:
            if not is_linear and length > _NOTICEABLE_STEP:
                raise _separation(terms, np.abs(basis @ step) * spreads)
            params = terms.uncentered(basis @ (point + step))
            return Solution(params, terms.uncentered(basis), first, sums, iteration)
        if iteration == maxiter:
            break
        if not is_linear:
            step *= min(1, _LONGEST_STEP / length)
        tolerated = np.inf if is_linear else sums["deviance"] + 1e-9 * (first["deviance"] + 1)
        if (lower := _descended(evaluate, basis, point, step, tolerated)) is None:
            break
        point, sums = lower
        change, is_needed = _whitening(sums["information"])
        if is_needed:
            basis, ruler, point = basis @ change, ruler @ change, np.linalg.solve(change, point)
            sums = evaluate(basis, point)
    moving = terms.involved(np.abs(basis @ step) * spreads)
    raise FitError(
        f"No convergence after {iteration} iterations: {_listed(moving)} still moved. The cause "
        "may be separation, extreme values or too low a maxiter.",
        moving,
    )


def _descended(
    evaluate: Evaluate, basis: Array, point: Array, step: Array, tolerated: float
) -> tuple[Array, Mapping[str, Array]] | None:
    for _ in range(_MOST_HALVINGS):
        sums = evaluate(basis, point + step)
        if sums["deviance"] <= tolerated:
            return point + step, sums
        step = step / 2
    return None


def _correlation(information: Array) -> tuple[Array, Array]:
    sizes = np.sqrt(np.maximum(np.diag(information), 1e-200))
    return np.clip(information / np.outer(sizes, sizes), -1, 1), sizes


def _solved(information: Array, right: Array) -> Array:
    correlation, sizes = _correlation(information)
    return np.asarray((np.linalg.solve(correlation, (right.T / sizes).T).T / sizes).T)


def _whitening(information: Array) -> tuple[Array, bool]:
    """A change of basis towards unit information, and whether the information needs one."""
    correlation, sizes = _correlation(information)
    values, vectors = np.linalg.eigh(correlation)
    values = np.maximum(values, 1e-15 * max(values[-1], 1))
    is_needed = bool(max(values[-1], 1) > _WORST_CONDITION * values[0])
    return (vectors / np.sqrt(values)) @ vectors.T / sizes[:, None], is_needed


def _refuse_collinear(terms: Terms, directions: Array, spreads: Array) -> None:
    """Refuse if it takes huge multiples of the terms to make a column of size one."""
    sizes = np.where(terms.sizes > 0, terms.sizes, 1)
    vectors, multiples, _ = np.linalg.svd(terms.uncentered(directions) * sizes[:, None])
    cancelling = multiples > max(1 / _CANCELLED, 1e-8 * multiples[0])
    if cancelling.any():
        shares = np.linalg.norm(vectors[:, cancelling], axis=1)
        # Beside terms that are far from zero, another may have a small share and still be needed.
        is_needed = (shares > 1e-12) & (shares * multiples[0] * spreads / sizes > 1e5)
        is_needed[: terms.has_intercept] = False
        names = terms.involved(np.where(is_needed, 1, shares))
        fault = "does not vary" if len(names) == 1 else "are linearly dependent"
        raise FitError(
            f"Collinearity: {_listed(names)} {fault} {terms.within}, so there "
            "is no single estimate. Leave a term out.",
            names,
        )


def _separation(terms: Terms, shares: Array) -> FitError:
    names = terms.involved(shares)
    names = [name for name in names if name != "Intercept"] or names
    return FitError(
        f"Separation: the outcome of some rows is predicted perfectly by {_listed(names)}, so an "
        "estimate is infinite. Merge levels, or leave a term out.",
        names,
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return printable(", ".join(names[:12])) + more
