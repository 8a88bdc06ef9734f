"""The verdicts and plots, in Markdown."""

from nanbench.report.formats import markdown_table, markdown_text
from nanbench.report.grouping import Section
from nanbench.report.plots import Plot, plots
from nanbench.report.verdicts import PREVENTS, RULES, Verdict, cause_text, count_text, verdicts, wer_text


def headline_table(found: list[Verdict]) -> str:
    lines = [["recipe", "NaN in fp16, as reported", "born in", "prevents it", "WER, %"]]
    for verdict in found:
        cause = prevents = ""
        if trial := verdict.failing:
            births = [run.diagnosis for run in trial.reported if run.diagnosis]
            names = [f"{birth.op or 'the state'}, {birth.phase}" for birth in births]
            cause = max(sorted(names), key=names.count, default="")
            prevents = ", ".join(verdict.remedies()[PREVENTS]) or "nothing shown to"
            prevents += "" if trial.stress == 1 else f" (at ×{trial.stress:g})"
        lines.append(
            [verdict.recipe, verdict.reproduced, cause, prevents, wer_text(verdict.full_runs("fixed", "fp32"))]
        )
    return markdown_table(lines)


def verdict_list(verdict: Verdict) -> str:
    ladder = "; ".join(f"×{trial.stress:g}: {count_text(trial.reported)}" for trial in verdict.ladder)
    items = {"NaN in fp16": verdict.reproduced + (f". Runs that diverged, by stress: {ladder}" if ladder else "")}
    if margin := verdict.margin:
        items["Margin at the nominal rate"] = str(margin)
    if trial := verdict.failing:
        items[f"Cause at ×{trial.stress:g}"] = cause_text(trial.reported)
        for judgement, remedies in verdict.remedies().items():
            items[judgement] = "; ".join(f"{name} ({count_text(runs)})" for name, runs in remedies.items())
        if (after := cause_text(trial.runs("fixed", "fp16"))) and after != cause_text(trial.reported):
            items["With the fix, born in"] = after
    items |= {"The fix's speed": verdict.speed_cost, "The fix's WER in fp16": verdict.wer_cost}
    return "".join(f"- **{name}:** {markdown_text(text)}.\n" for name, text in items.items() if text)


def findings(parts: list[Section], folder: str) -> tuple[str, list[Plot]]:
    """The page's first chapter, and the plots that it expects in `folder`. The best-stocked section comes first."""
    blocks, drawn = ["## Verdicts\n"], []
    for section in sorted(parts, key=lambda section: -len(section.records)):
        found = verdicts(section)
        blocks += [
            headline_table(found),
            markdown_text(section.caption) + " WER is of `fixed` in fp32, at the full budget.\n",
        ]
        if not any(len(trial.reported) > 1 for verdict in found for trial in verdict.trials):
            blocks.append("With one seed, no remedy can be shown to work. The tables have each run.\n")
            continue
        for plot in plots(found, section.slug):
            drawn.append(plot)
            blocks.append(f"![{plot.legend}]({folder}{plot.name})\n\n{plot.legend}\n")
        blocks += [f"### {markdown_text(verdict.recipe)}\n\n{verdict_list(verdict)}" for verdict in found]
    blocks += ["### The rules\n", "".join(f"- {rule}\n" for rule in RULES)]
    return "\n".join(blocks), drawn
