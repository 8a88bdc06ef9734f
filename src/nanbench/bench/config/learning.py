"""When a run has learned."""

from typing import NamedTuple

from nanbench.bench.config.recipes import find_recipe, recipe_files

# The share of the way from the trivial baseline's held-out loss to that of a healthy full run.
LEARNED_SHARE = 0.75


class Span(NamedTuple):
    """This is the way that a held-out loss has to go, from guessing to a healthy run's level."""

    baseline: float
    healthy: float

    @classmethod
    def of(cls, recipe: str, baseline: float, *, pretraining: bool) -> "Span":
        """A recipe that names no healthy loss is held to a loss of zero, which errs on the strict side."""
        known = find_recipe(recipe)[1].healthy_loss if recipe in recipe_files() else {}
        return cls(baseline, min(baseline, known.get("pretraining" if pretraining else "training", 0)))

    def at(self, share: float) -> float:
        return self.baseline - share * (self.baseline - self.healthy)

    def is_learned(self, loss: float | None) -> bool:
        return loss is not None and loss < self.at(LEARNED_SHARE)
