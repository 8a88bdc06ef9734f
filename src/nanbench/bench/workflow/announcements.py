"""What the workflow says before its first job, and after its last."""

import shlex
from collections.abc import Collection
from pathlib import Path

from nanbench.bench.home import RESULTS
from nanbench.bench.workflow.plan import Plan
from nanbench.files import read_text


def opening_words(plan: Plan) -> str:
    """Says how much of the report will be quoted from the published results. It is empty if no run will be."""
    quoted = sum(Path(path).is_relative_to(RESULTS / "records") for path in plan.wanted_files())
    if not quoted:
        return ""
    specs, _ = plan.left_to_do()
    return (
        f"This suite QUOTES {quoted} published run(s), and trains {len(specs)} here. "
        "To train them all yourself, add published=none to --config.\n"
    )


def closing_words(plan: Plan, goals: Collection[str]) -> str:
    summaries = [Path(plan.out, "report", scope, "summary.txt") for scope in plan.wanted_scopes]
    words = "".join(
        f"\n{read_text(path)}\nOpen {path.parent}/report.html. The tables are beside it.\n"
        for path in summaries
        if path.exists()
    )
    if words and "publish" not in goals and plan.asks_for_gpus:
        given = plan.options.model_dump(exclude_unset=True, exclude={"stale"})
        config = shlex.join(f"{key}={value}" for key, value in given.items())
        words += f"To publish these runs from a checkout: envs/run snakemake publish --config {config}\n"
    return words
