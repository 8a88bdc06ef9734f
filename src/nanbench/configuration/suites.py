"""A suite: a list of cells, written as groups of every combination of their axes."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from nanbench.configuration.cell import Cell
from nanbench.configuration.recipes import find_recipe, recipe_folders
from nanbench.configuration.settings import Settings, read_yaml, validated
from nanbench.corpora.catalogue import CORPORA
from nanbench.errors import InputError, require_known
from nanbench.records import PRECISIONS

Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class SuiteCorpus(Settings):
    kind: str
    source: str | None = None  # under the `corpora` folder, unless it is absolute
    download: tuple[Name, ...] | None = None  # the parts to fetch when no `corpora` folder is given


class Group(Settings):
    corpus: Name
    recipes: tuple[str, ...]
    variants: tuple[str, ...] | Literal["all"] = ("reported", "fixed")
    precisions: tuple[str, ...] = PRECISIONS
    stress: tuple[float, ...] = (1,)
    seeds: tuple[int, ...] = (0,)
    set: dict[str, Any] = Field(default_factory=dict)


class Suite(Settings):
    about: str = ""
    size: str = "tiny"
    corpora: dict[Name, SuiteCorpus] = Field(default_factory=dict)
    groups: Annotated[tuple[Group, ...], Field(min_length=1)]

    def corpus(self, name: str, where: object) -> SuiteCorpus:
        require_known("corpus", name, [*self.corpora, *CORPORA], where)
        corpus = self.corpora.get(name) or SuiteCorpus(kind=name)
        require_known("kind of corpus", corpus.kind, CORPORA, where)
        return corpus

    def cells(self, where: object) -> Iterator[tuple[str, Cell]]:
        """Each cell with the name of its corpus."""
        for group in self.groups:
            for name in group.recipes:
                variants = find_recipe(name, where)[1].variants if group.variants == "all" else group.variants
                for variant, precision, stress, seed in product(variants, group.precisions, group.stress, group.seeds):
                    try:
                        yield group.corpus, Cell.of(name, variant, precision, self.size, stress, seed, group.set, "set")
                    except InputError as error:
                        raise InputError(f"{where}: {error}") from None


def suite_files() -> dict[str, Path]:
    return {path.stem: path for folder in recipe_folders() for path in sorted(folder.glob("suites/*.yaml"))}


def find_suite(name: str) -> tuple[Path, Suite]:
    """By its name, or by the path of a YAML file."""
    if not name.endswith((".yaml", ".yml")):
        require_known("suite", name, suite_files())
    path = suite_files().get(name, Path(name))
    return path, validated(Suite, read_yaml(path), path)
