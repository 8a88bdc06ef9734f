"""A suite: a list of runs, written as groups of every combination of their axes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from nanbench.bench.config.forking import require_same_weights
from nanbench.bench.config.protocol import BASELINES, PRECISIONS
from nanbench.bench.config.recipes import find_recipe, recipe_folders
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.settings import Settings, read_yaml, validated
from nanbench.bench.corpora.catalogue import CORPORA
from nanbench.errors import InputError, require_known

Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class SuiteCorpus(Settings):
    """This says where a suite finds a corpus, and what it takes of it."""

    kind: str
    source: str | None = None  # under the `corpora` folder, unless it is absolute
    download: tuple[Name, ...] | None = None  # the parts to fetch when no `corpora` folder is given
    clips: str | None = None  # a list of the ids to take, with their splits; beside the suite, unless it is absolute

    @property
    def parts(self) -> tuple[str, ...]:
        return self.download or CORPORA[self.kind].download

    def clip_list(self, suite: Path) -> Path | None:
        if not self.clips:
            return None
        return (suite.parent / Path(self.clips).expanduser()).resolve()


class Resources(Settings):
    """This is what one run asks of a scheduler."""

    gpus: NonNegativeInt = 0  # on one machine, each with a process of its own
    memory_gb: PositiveFloat = 4
    hours: PositiveFloat = 2
    gpu_memory_gb: PositiveFloat | None = None  # lets runs share a card; by default each has one to itself


class Forks(Settings):
    """This stands for every combination of these, each going on from a checkpoint of its parent.

    An axis not given is the parent's.
    """

    variants: tuple[str, ...] | None = None
    precisions: tuple[str, ...] | None = None
    set: dict[str, Any] = Field(default_factory=dict)


class Group(Settings):
    """This stands for a run of every combination of its lists."""

    corpus: Name
    recipes: tuple[str, ...]
    size: str | None = None  # in place of the suite's
    variants: tuple[str, ...] | Literal["all"] = ("reported", "fixed")
    precisions: tuple[str, ...] = PRECISIONS
    stress: tuple[float, ...] | Literal["hard"] = (1,)  # "hard" is what the suite's own sweep finds
    seeds: tuple[int, ...] = (0,)
    set: dict[str, Any] = Field(default_factory=dict)
    forks: tuple[Forks, ...] | None = None  # of each run
    alone: bool = False  # no other job runs beside these, so that their speed can be cited
    optional: bool = False  # left out where its corpus is not on disk
    tries_remedies: bool = True  # on a hard workload, whether a user's remedy is tried here
    resources: Resources = Resources()

    @property
    def is_sweep(self) -> bool:
        return bool(self.set.get("sweep"))

    @property
    def has_reported(self) -> bool:
        return self.variants == "all" or "reported" in self.variants

    def specs(self, size: str, where: object, swept: Callable[[str], Sequence[float]]) -> Iterator[RunSpec]:
        for name in self.recipes:
            for variant in find_recipe(name, where)[1].variants if self.variants == "all" else self.variants:
                try:
                    spec = RunSpec.of(name, variant, size=self.size or size, overrides=self.set, source="set")
                    stresses = swept(name) if self.stress == "hard" else self.stress
                    yield from (spec.at(*axes) for axes in product(self.precisions, stresses, self.seeds))
                except InputError as error:
                    raise InputError(f"{where}: {error}") from None

    def forks_of(self, parent: RunSpec, where: object) -> list[RunSpec]:
        """Where each starts is known only once the parent has ended."""
        found: dict[str, RunSpec] = {}
        for forks in self.forks or ():
            for variant, precision in product(
                forks.variants or [parent.variant], forks.precisions or [parent.precision]
            ):
                try:
                    axes = (variant, precision, parent.size, parent.stress, parent.seed)
                    spec = RunSpec.of(parent.recipe, *axes, overrides=self.set | forks.set, source="set")
                except InputError as error:
                    raise InputError(f"{where}: {error}") from None
                require_same_weights(spec, parent, where)
                found.setdefault(spec.key, spec)
        return [spec for key, spec in found.items() if key != parent.key]


class Timed(Settings):
    """Each recipe's variants and precisions are timed in turns, on made-up batches and an idle machine."""

    recipes: tuple[str, ...]
    size: str | None = None  # in place of the suite's
    variants: Annotated[tuple[str, ...], Field(min_length=1)] = BASELINES
    precisions: Annotated[tuple[str, ...], Field(min_length=1)] = PRECISIONS
    seconds: NonNegativeFloat = 40  # for each comparison
    set: dict[str, Any] = Field(default_factory=dict)

    def specs(self, recipe: str, size: str, where: object) -> list[RunSpec]:
        """The first is the baseline."""
        axes = product(self.precisions, self.variants)
        try:
            return [
                RunSpec.of(recipe, name, precision, self.size or size, overrides=self.set, source="set")
                for precision, name in axes
            ]
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


class Suite(Settings):
    """This is a suite's YAML file: its corpora, its groups of runs, and what it times."""

    about: str = ""
    size: str = "tiny"
    reuse_published: bool = False
    resources: Resources = Resources()
    corpora: dict[Name, SuiteCorpus] = Field(default_factory=dict)
    groups: Annotated[tuple[Group, ...], Field(min_length=1)]
    timed: tuple[Timed, ...] = ()

    def corpus(self, name: str, where: object) -> SuiteCorpus:
        require_known("corpus", name, [*self.corpora, *CORPORA], where)
        corpus = self.corpora.get(name) or SuiteCorpus(kind=name)
        require_known("kind of corpus", corpus.kind, CORPORA, where)
        return corpus

    def specs(self, where: object) -> Iterator[tuple[Group, RunSpec]]:
        """A group whose stress is "hard" gives its runs at each stress that the sweep may choose."""
        for group in self.groups:
            yield from ((group, spec) for spec in group.specs(self.size, where, partial(self._swept, group.corpus)))

    def _swept(self, corpus: str, recipe: str) -> list[float]:
        sweeps = [each for each in self.groups if each.is_sweep and each.corpus == corpus and recipe in each.recipes]
        deciding = [each for each in sweeps if "fp32" in each.precisions and each.has_reported]
        stresses = {stress for each in deciding if each.stress != "hard" for stress in each.stress}
        if 1 not in stresses or len(stresses) < 2:
            raise InputError(
                f'"stress: hard" needs groups with "sweep: true" that train {recipe} on {corpus} as reported in fp32: '
                "at a stress of 1, and at the rates to choose from."
            )
        return sorted(stresses - {1})

    def trials_of(self, remedy: str, where: object) -> list[Group]:
        """Returns the remedy on each hard workload, beside the two variants that it is held against."""
        groups = [each for each in self.groups if each.stress != (1,) and not (each.is_sweep or each.forks is not None)]
        groups = [each for each in groups if each.tries_remedies and "reported" in each.variants]
        if not groups:
            raise InputError(f"{where}: has no hard workload to try a remedy on. Use suite=main, or suite=gpu_day.")
        return [each.model_copy(update={"variants": (*BASELINES, remedy), "precisions": ("fp16",)}) for each in groups]

    def resources_of(self, group: Group) -> Resources:
        """Returns the suite's resources, with whatever the group gives in their place."""
        return self.resources.model_copy(update=group.resources.model_dump(exclude_unset=True))


def suite_files() -> dict[str, Path]:
    return {path.stem: path for folder in recipe_folders() for path in sorted(folder.glob("suites/*.yaml"))}


def find_suite(name: str) -> tuple[Path, Suite]:
    """Finds it by its name, or by the path of a YAML file."""
    if not name.lower().endswith((".yaml", ".yml")):
        require_known("suite", name, suite_files())
    path = suite_files().get(name, Path(name))
    return path, validated(Suite, read_yaml(path), path)
