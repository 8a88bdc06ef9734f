"""The law of the first overflow: a power of the warm-up's slope, of the width and of the depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from nanbench.bench.records import Record


class Setting(NamedTuple):
    """This is all that the law knows of a run."""

    slope: float
    width: int
    blocks: int

    @classmethod
    def of(cls, run: Record) -> "Setting":
        model = run.config["model"]
        return cls(run.slope or 0, model["width"], model["blocks"])

    @property
    def terms(self) -> np.ndarray:
        return np.array([1, *np.log(self)])


class Observation(NamedTuple):
    """A run that ended with no overflow gives only a lower bound."""

    setting: Setting
    update: int
    is_lower_bound: bool

    @classmethod
    def of(cls, run: Record) -> "Observation":
        update = first_overflow(run)
        return cls(Setting.of(run), update or run.updates, is_lower_bound=update is None)


class Forecast(NamedTuple):
    """This is the expected update, with a 95% interval for one run."""

    update: int
    low: int
    high: int


def first_overflow(run: Record) -> int | None:
    """Returns the update whose forward pass was the first to overflow."""
    if run.nonfinite_losses and (run.diagnosis is None or run.diagnosis.phase != "backward"):
        return run.first_nonfinite_update
    return None


@dataclass(frozen=True)
class Law:
    """The logarithm of the update is normal, around a line in the logarithms of the setting."""

    coefficients: np.ndarray  # the intercept, and then the exponents in the order of `Setting`
    covariance: np.ndarray
    scatter: float
    freedom: int

    @classmethod
    def fitted_to(cls, observations: Sequence[Observation]) -> "Law":
        """Fits by maximum likelihood. Without lower bounds, that is least squares."""
        terms = np.array([each.setting.terms for each in observations])
        logs = np.log([each.update for each in observations])
        is_bound = np.array([each.is_lower_bound for each in observations])

        def cost(values: np.ndarray) -> float:
            normal = stats.norm(terms @ values[:-1], np.exp(values[-1]))
            return -np.where(is_bound, normal.logsf(logs), normal.logpdf(logs)).sum()

        start = np.linalg.lstsq(terms, logs)[0]
        best = optimize.minimize(cost, [*start, np.log(np.std(logs - terms @ start))]).x
        seen = terms[~is_bound]
        freedom = len(seen) - len(start)
        scatter = float(np.exp(best[-1]) * np.sqrt(len(seen) / freedom))
        return cls(best[:-1], scatter**2 * np.linalg.inv(seen.T @ seen), scatter, freedom)

    @property
    def _student(self) -> float:
        return float(stats.t(self.freedom).ppf(0.975))

    def forecast(self, setting: Setting) -> Forecast:
        middle = setting.terms @ self.coefficients
        reach = self._student * np.sqrt(self.scatter**2 + setting.terms @ self.covariance @ setting.terms)
        return Forecast(*(round(np.exp(value)) for value in (middle, middle - reach, middle + reach)))

    def exponents(self) -> dict[str, list[float]]:
        """Returns each with the two ends of its 95% interval."""
        found = {}
        for place, name in enumerate(Setting._fields, 1):
            value = self.coefficients[place]
            reach = self._student * np.sqrt(self.covariance[place, place])
            found[name] = [round(float(each), 2) for each in (value, value - reach, value + reach)]
        return found
