"""The verdicts and plots, in Markdown."""

from nanbench.report.formats import markdown_table, markdown_text
from nanbench.report.grouping import Section
from nanbench.report.plots import Plot, plots
from nanbench.report.verdicts import (
    PREVENTS,
    RULES,
    STILL_FAILS,
    UNDECIDED,
    Trial,
    Verdict,
    cause_text,
    count_text,
    verdicts,
    wer_text,
)


def _birth(trial: Trial) -> str:
    births = [run.birth for run in trial.reported if run.birth]
    return max(sorted(births), key=births.count, default="")


def _what_prevents(verdict: Verdict) -> str:
    remedies = verdict.remedies()
    if remedies[PREVENTS]:
        return ", ".join(remedies[PREVENTS])
    if remedies[UNDECIDED] or not remedies[STILL_FAILS]:
        return "too few runs to tell"
    return f"none of: {', '.join(remedies[STILL_FAILS])}"


def headline_table(found: list[Verdict]) -> str:
    lines = [["recipe", "NaN in fp16, as reported", "born in", "shown to prevent it", "WER, %"]]
    for verdict in found:
        birth = prevents = ""
        if verdict.first_failing and verdict.failing:
            birth, prevents = _birth(verdict.first_failing), _what_prevents(verdict)
            prevents += "" if verdict.failing.stress == 1 else f" (at ×{verdict.failing.stress:g})"
        wer = wer_text(verdict.full_runs("fixed", "fp32"))
        if wer or verdict.ladder:
            lines.append([verdict.recipe, verdict.reproduced, birth, prevents, wer])
    return markdown_table(lines) if len(lines) > 1 else ""


def _ladder_table(verdict: Verdict) -> str:
    lines = [["stress", "updates", "diverged in fp16: reported", "born in", "fixed", "born in"]]
    for trial in verdict.trials:
        if trial.reported:
            sides = (trial.reported, trial.runs("fixed", "fp16"))
            texts = [text for runs in sides for text in (count_text(runs) if runs else "not run", cause_text(runs))]
            lines.append([f"×{trial.stress:g}", str(trial.setting[0]), *texts])
    return f"\n{markdown_table(lines)}" if len(lines) > 1 else ""


def verdict_text(verdict: Verdict) -> str:
    items = {"NaN in fp16": verdict.reproduced, "Margin at the nominal rate": str(verdict.margin or "")}
    for judgement, remedies in verdict.remedies().items():
        if verdict.failing:
            counts = (f"{name} ({count_text(runs)})" for name, runs in remedies.items())
            items[f"{judgement} at ×{verdict.failing.stress:g}"] = "; ".join(counts)
    items |= {"The fix's speed": verdict.speed_cost, "The fix's WER in fp16": verdict.wer_cost}
    return "".join(f"- **{name}:** {markdown_text(text)}.\n" for name, text in items.items() if text) + _ladder_table(
        verdict
    )


def findings(parts: list[Section], folder: str) -> tuple[str, list[Plot]]:
    """The page's first chapter, and the plots that it expects in `folder`. The best-stocked section comes first."""
    blocks, drawn = ["## Verdicts\n"], []
    for section in sorted(parts, key=lambda section: -len(section.records)):
        found = verdicts(section)
        if not (table := headline_table(found)):
            continue
        blocks += [table, markdown_text(section.caption) + " WER is of `fixed` in fp32, at the full budget.\n"]
        if not any(len(trial.reported) > 1 for verdict in found for trial in verdict.trials):
            blocks.append("With one seed, no remedy can be shown to work. The tables have each run.\n")
            continue
        for plot in plots(found, section.slug):
            drawn.append(plot)
            blocks.append(f"![{plot.legend}]({folder}{plot.name})\n\n{plot.legend}\n")
        blocks += [f"### {markdown_text(verdict.recipe)}\n\n{verdict_text(verdict)}" for verdict in found]
    blocks += ["### The rules\n", "".join(f"- {rule}\n" for rule in RULES)]
    return "\n".join(blocks), drawn
