"""Which files each report is made from, as far as the runs so far have decided."""

from collections import defaultdict
from collections.abc import Callable

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.workflow.ladder import Ladder


class ReportNeeds:
    """A report's scope is the whole suite, or one recipe of it. Every file is needed by one scope of each kind.

    Most needs are fixed when the plan is made. Those of a sweep grow as its ladder is climbed.
    """

    def __init__(self, suite: str, out: str) -> None:
        self._suite = suite
        self._out = out
        self.fixed: dict[str, dict[str, None]] = defaultdict(dict)  # by scope, the files in their order
        self._ladders: dict[str, dict[tuple[str, str], Ladder]] = defaultdict(dict)

    def scope_of(self, recipe: str | None) -> str:
        return f"{self._suite}-{recipe}" if recipe else self._suite

    def add(self, recipe: str, paths: list[str]) -> None:
        for scope in (self._suite, self.scope_of(recipe)):
            self.fixed[scope] |= dict.fromkeys(paths)

    def add_to_ladder(self, corpus: str, spec: RunSpec, paths: list[str], *, is_sweep: bool) -> None:
        ladder = self._ladders[self._suite].setdefault((corpus, spec.recipe), Ladder())
        self._ladders[self.scope_of(spec.recipe)][corpus, spec.recipe] = ladder
        ladder.add(spec, paths, is_sweep=is_sweep)
        self.add(spec.recipe, [])  # so that the recipe has a report

    def awaited(self, scope: str) -> list[str]:
        """Names the jobs whose ends decide what else the report needs."""
        paths = (path for ladder in self._ladders[scope].values() for path in ladder.needs().awaited)
        return [path.removeprefix(f"{self._out}/cells/").removesuffix("/record.json") for path in paths]

    def decided(self, scope: str, await_end: Callable[[str], object]) -> list[str]:
        """`await_end` raises until that job has ended, which is how Snakemake learns to ask again."""
        for name in self.awaited(scope):
            await_end(name)
        return self._climbed(scope)

    def so_far(self, scope: str) -> list[str]:
        return [*self.fixed[scope], *self._climbed(scope)]

    def at_most(self, scope: str) -> set[str]:
        climbable = (path for ladder in self._ladders[scope].values() for path in ladder.at_most())
        return {*self.fixed[scope], *climbable}

    def _climbed(self, scope: str) -> list[str]:
        return list(dict.fromkeys(path for ladder in self._ladders[scope].values() for path in ladder.needs().runs))
