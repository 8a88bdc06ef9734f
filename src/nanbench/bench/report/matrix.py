"""Every remedy against every recipe that failed, in one table."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple
from urllib.parse import quote

from nanbench.bench.records import Record
from nanbench.bench.report.families import UNCHANGED, Change, studies
from nanbench.bench.report.family_tables import effect_text
from nanbench.bench.report.formats import markdown_text, marked_up_table
from nanbench.bench.report.grouping import Section
from nanbench.bench.report.verdicts import Judgement, failures, verdicts
from nanbench.bench.report.words import recipe_title

_WORDS = {Judgement.PREVENTS: "cures", Judgement.FINITE: "stays finite", Judgement.UNDECIDED: "stays finite"}


class Trialled(NamedTuple):
    recipe: str
    remedy: str
    verdict: str
    runs: list[Record]


def _trialled(section: Section) -> Iterator[Trialled]:
    for study in studies(section):
        recipe = study.first.recipe
        for change, judged in study.remedies.items():
            if change != UNCHANGED:
                yield Trialled(recipe, change.title(recipe), effect_text(judged), [each.run for each in judged])
    for verdict in verdicts(section):
        for judgement, some in verdict.remedies.items():
            for runs in some.values():
                assert verdict.failing
                count = len(failures(runs)) if judgement == Judgement.STILL_FAILS else len(runs) - len(failures(runs))
                words = f"{_WORDS.get(judgement, judgement)} ({count} of {len(runs)})"
                change = Change.between(verdict.failing.reported[0], runs[0])
                yield Trialled(verdict.recipe, change.title(verdict.recipe), words, runs)


def remedy_matrix(parts: list[Section], *, linked: bool, fewest: int = 1, without: Collection[str] = ()) -> str:
    """Of the remedies that were tried on at least `fewest` recipes. A link names its runs, for the web page."""
    cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    found = (each for section in parts for each in _trialled(section) if each.recipe not in without)
    once = {(each.verdict, *map(id, each.runs)): each for each in found}  # a run may stand in two protocols' sections
    for each in once.values():
        text, keys = markdown_text(each.verdict), ",".join(quote(run.key, safe="") for run in each.runs)
        cells[each.remedy][each.recipe].append(f"[{text}](#runs={keys})" if linked else text)
    remedies = sorted(
        (name for name in cells if len(cells[name]) >= fewest), key=lambda name: (-len(cells[name]), name)
    )
    recipes = sorted({recipe for name in remedies for recipe in cells[name]})
    lines = [
        ["remedy", *(markdown_text(recipe_title(recipe)) for recipe in recipes)],
        *([markdown_text(name), *(" / ".join(cells[name][recipe]) for recipe in recipes)] for name in remedies),
    ]
    return marked_up_table(lines)
