"""The verdicts and plots, in Markdown."""

from collections import Counter
from collections.abc import Iterator

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.advice import ADVICE_RULE, advice
from nanbench.bench.report.families import FORK_RULES, Study, studies
from nanbench.bench.report.family_plot import ramp_plot
from nanbench.bench.report.family_tables import studies_text
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.grouping import Section, grouped
from nanbench.bench.report.plots import Plot, plots
from nanbench.bench.report.verdicts import (
    RULES,
    TOO_FEW,
    Difference,
    Judgement,
    Verdict,
    cause_text,
    count_text,
    failures,
    verdicts,
    wer_text,
)

_SEVERAL = 3  # recipes
_ONLY_WER = "Each of these runs stayed finite. With one seed, they give a WER but no verdict.\n"
_WER_COLUMNS = [f"WER in {name}, %" for name in PRECISIONS]


def _what_prevents(verdict: Verdict) -> str:
    remedies = verdict.remedies
    if remedies[Judgement.PREVENTS]:
        return ", ".join(remedies[Judgement.PREVENTS])
    if remedies[Judgement.FINITE]:
        return f"none that learned; {', '.join(remedies[Judgement.FINITE])} stayed finite"
    return TOO_FEW if remedies[Judgement.UNDECIDED] or not remedies[Judgement.STILL_FAILS] else "none of those tried"


def _failure_line(verdict: Verdict) -> list[str]:
    start = [verdict.recipe, str(advice(verdict)), str(verdict.reproduced)]
    if (trial := verdict.failing) is None:
        hardest = max(verdict.tried, key=lambda trial: (trial.stress, len(trial.reported)))
        return [*start, count_text(hardest.reported, stalls=False), "", "", ""]
    count = count_text(trial.reported, stalls=False) + ("" if trial.stress == 1 else f" at ×{trial.stress:g}")
    judged = [_what_prevents(verdict), ", ".join(verdict.remedies[Judgement.STILL_FAILS])]
    return [*start, count, cause_text(trial.reported), *judged]


def _full_wer_text(runs: list[Record]) -> str:
    if runs and failures(runs) == runs:
        return "diverged"
    lost = f", {len(failures(runs))} diverged" if failures(runs) else ""
    return f"{wer_text(runs)}, n={len(runs)}{lost}" if runs else "not run"


def accuracy_table(found: list[Verdict]) -> str:
    lines = [
        [verdict.recipe, variant, *map(_full_wer_text, runs)]
        for verdict in found
        for variant in dict.fromkeys(row.first.variant for trial in verdict.trials for row in trial.rows)
        if any(runs := [verdict.full_runs(variant, precision) for precision in PRECISIONS])
    ]
    return markdown_table([["at the full budget", "variant", *_WER_COLUMNS], *lines])


def _cost_table(found: list[Verdict]) -> str:
    lines = [
        [verdict.recipe, *map(_full_wer_text, runs)]
        for verdict in found
        for runs in [[verdict.full_runs("fixed", precision) for precision in PRECISIONS]]
        if any(runs)
    ]
    return markdown_table([["with the fix", *_WER_COLUMNS], *lines])


def _tally(found: list[Verdict]) -> str:
    """Of the advice that is common to several recipes."""
    judged = [(name, kind) for verdict in found for kind, some in verdict.remedies.items() for name in some]
    tried = Counter(name for name, kind in judged if kind in (Judgement.PREVENTS, Judgement.STILL_FAILS))
    works = Counter(name for name, kind in judged if kind == Judgement.PREVENTS)
    common = sorted((name for name in tried if tried[name] >= _SEVERAL), key=lambda name: -works[name] / tried[name])
    counts = markdown_text("; ".join(f"{name}, {works[name]} of {tried[name]}" for name in common))
    return counts and f"**Recipes in which a remedy prevents the NaN, of those where it was judged:** {counts}.\n"


def headline(found: list[Verdict], caption: str) -> str:
    """What fails and what prevents it, and then what the fix costs."""
    header = ["recipe", "use", "NaN in fp16, as reported", "diverged", "born in", "prevents it", "still fails"]
    lines = [_failure_line(verdict) for verdict in found if verdict.tried]
    tables = markdown_blocks(_tally(found), markdown_table([header, *lines]), _cost_table(found))
    return f"{tables}\n{markdown_text(caption)}\n" if tables else ""


def _ladder_table(verdict: Verdict) -> str:
    lines = []
    for trial in verdict.tried:
        sides = (trial.reported, trial.runs("fixed", "fp16"))
        texts = [text for runs in sides for text in (count_text(runs) if runs else "not run", cause_text(runs))]
        lines.append([f"×{trial.stress:g}", str(trial.setting[0]), *texts])
    return markdown_table([["stress", "updates", "diverged in fp16: reported", "born in", "fixed", "born in"], *lines])


def _lasted(diverged: list[Record]) -> str:
    if not diverged:
        return ""
    middle = sorted(diverged, key=lambda run: run.updates)[(len(diverged) - 1) // 2]
    return str(middle.updates) + (", in evaluation" if middle.failed_in_evaluation else "")


def _remedy_table(verdict: Verdict) -> str:
    if (trial := verdict.failing) is None:
        return ""

    def line(name: str, judgement: str, runs: list[Record]) -> list[str]:
        return [name, judgement, count_text(runs), _lasted(failures(runs)), cause_text(runs)]

    lines = [line(name, kind, runs) for kind, some in verdict.remedies.items() for name, runs in some.items()]
    header = [f"remedy at ×{trial.stress:g}", "verdict", "diverged", "after updates (median)", "born in"]
    return markdown_table([header, line("none", "", trial.reported), *lines]) if lines else ""


def verdict_text(verdict: Verdict) -> str:
    advised = advice(verdict)
    compared = [choice for choice in dict.fromkeys([advised.choice, ("fixed", "fp16")]) if choice]
    costs = {f"WER of {name} in {half}": verdict.wer_cost(name, half) for name, half in compared if half != "fp32"}
    items = {
        "Use": str(advised) if verdict.tried else "",
        "NaN in fp16": str(verdict.reproduced),
        "Margin at the nominal rate": str(verdict.margin or ""),
        **{name: str(cost) for name, cost in costs.items() if cost.finding != Difference.NOT_MEASURED},
    }
    bullets = "".join(f"- **{name}:** {markdown_text(text)}.\n" for name, text in items.items() if text)
    return markdown_blocks(bullets, _ladder_table(verdict), _remedy_table(verdict))


def forks_by_recipe(found: list[Study], plots_folder: str = "") -> Iterator[tuple[str, str, list[Plot]]]:
    """Each recipe that has something to show, with its tables and pictures as Markdown, and those pictures."""
    for recipe, some in grouped(found, lambda study: study.first.recipe).items():
        if text := studies_text(some):
            pictures = [plot for study in some if (plot := ramp_plot(study))]
            yield recipe, markdown_blocks(text, *(plot.markdown(plots_folder) for plot in pictures)), pictures


def _forked(found: list[Study], section: Section) -> tuple[str, list[Plot]]:
    blocks, drawn = [], []
    for recipe, text, pictures in forks_by_recipe(found):
        blocks += [f"#### {markdown_text(recipe)}\n", text]
        drawn += pictures
    quiet = [study.first.recipe for study in found if not (study.failures or study.first.is_ramp)]
    closing = f"No fork failed in fp16 of {', '.join(dict.fromkeys(quiet))}. " * bool(quiet) + section.caption
    return markdown_blocks(*blocks, f"{markdown_text(closing)}\n"), drawn


def findings(parts: list[Section]) -> tuple[str, list[Plot]]:
    """The page's first chapters, and their plots. The best-stocked section comes first."""
    heads, details, drawn = ["## Verdicts\n"], list[str](), []
    for section in sorted(parts, key=lambda section: -len(section.records)):
        found, title = verdicts(section), markdown_text(section.title)
        if forked := studies(section):
            text, pictures = _forked(forked, section)
            heads += [f"### Ramps and forks: {title}\n", text]
            drawn += pictures
        if section.shows_only_wer and (table := accuracy_table(found)):
            heads += [f"### {title}\n", _ONLY_WER, table, f"{markdown_text(section.caption)}\n"]
            continue
        if not (tables := headline(found, section.caption)):
            continue
        heads += [f"### {title}\n", tables]
        if not any(len(trial.reported) > 1 for verdict in found for trial in verdict.tried):
            heads.append("With one seed, no remedy can be shown to work. The tables have each run.\n")
            continue
        details.append(f"## Evidence: {title}\n")
        for plot in plots(found, section.slug):
            drawn.append(plot)
            details.append(plot.markdown())
        details += [f"### {markdown_text(verdict.recipe)}\n\n{verdict_text(verdict)}" for verdict in found]
    rules = "".join(f"- {rule}\n" for rule in (*FORK_RULES, *RULES, ADVICE_RULE))
    return "\n".join([*heads, "### The rules\n", rules, *details]), drawn
