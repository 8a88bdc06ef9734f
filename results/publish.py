"""Copies records here, and regenerates every published table, plot and figure from what is here."""

import argparse
import re
import shutil
import sys
import textwrap
from pathlib import Path

import answers
import cited
import costs
import real_size
from evidence import FINETUNING, Evidence

from nanbench.bench.records import RECORD_FILE, Record
from nanbench.bench.report.benchmark import BENCHMARK_FILE, Benchmark
from nanbench.bench.report.families import studies
from nanbench.bench.report.family_plot import ramp_plot_name
from nanbench.bench.report.findings import accuracy_table, forks_by_recipe, verdict_text
from nanbench.bench.report.formats import markdown_blocks, markdown_text
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.report.grouping import grouped, sections
from nanbench.bench.report.matrix import remedy_matrix
from nanbench.bench.report.plots import Plot
from nanbench.bench.report.speed import SPEED_FILE, Speed
from nanbench.bench.report.verdicts import verdicts
from nanbench.bench.report.web import web_page
from nanbench.bench.report.writing import filled_tables, write_csvs
from nanbench.errors import InputError
from nanbench.files import write_text

RESULTS = Path(__file__).parent
_MARKED = re.compile(r"(<!-- figures(?:: ([\w-]+))? -->\n).*?(?=<!-- /figures -->)", re.DOTALL)
_KINDS = {
    RECORD_FILE: ("records", Record),
    SPEED_FILE: ("speed", Speed),
    CHECKS_FILE: ("checks", GpuChecks),
    BENCHMARK_FILE: ("benchmarks", Benchmark),
}


def add(place: Path) -> None:
    for path in sorted(path for name in _KINDS for path in place.rglob(name)) if place.is_dir() else [place]:
        folder, kind = _KINDS.get(path.name, _KINDS[RECORD_FILE])
        target = RESULTS / folder / kind.read(path).published_path  # reading refuses a damaged one
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def part(name: str) -> str:
    return (RESULTS / "parts" / f"{name}.md").read_text()


def recipe_blocks(evidence: Evidence) -> tuple[dict[str, str], list[Plot]]:
    """What each recipe's page shows of it, and the pictures there."""
    blocks: list[tuple[str, str]] = []
    plots: list[Plot] = []
    for section in sorted(evidence.on_grid, key=lambda section: not studies(section)):
        for recipe, forks, drawn in forks_by_recipe(studies(section), "../../results/tables/"):
            plots += drawn
            caption = f"{markdown_text(section.of(recipe).caption)}\n"
            blocks += [(recipe, text) for text in ("### Ramps\n", forks, caption)]
        for verdict in verdicts(section):
            is_only_word = verdict.failing or verdict.recipe not in evidence.ramps
            texts = [verdict_text(verdict) if is_only_word else "", accuracy_table([verdict])]
            texts = ["### At the nominal rate\n", *texts, f"{markdown_text(section.of(verdict.recipe).caption)}\n"]
            blocks += [(verdict.recipe, text) for text in texts]
    by_recipe = grouped(blocks, lambda block: block[0])
    return {recipe: markdown_blocks(*(text for _, text in some)) for recipe, some in by_recipe.items()}, plots


def as_plain_text(markdown: str) -> str:
    items = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", markdown).replace("**", "").split("\n- ")
    return "".join(f"{textwrap.fill(' '.join(item.removeprefix('- ').split()), 100)}\n\n" for item in items)


def fill(page: Path, blocks: dict[str, str], top: Path) -> None:
    """Between each pair of marks in a page that is otherwise written by hand. A mark without a name takes `""`."""

    def filled(mark: re.Match[str]) -> str:
        if (name := mark[2] or "") not in blocks:
            raise InputError(f"{page}: nothing named {name} is published. Run that benchmark, and publish it.")
        return mark[1] + blocks[name]

    write_text(top / page, _MARKED.sub(filled, (RESULTS.parent / page).read_text()))


def generate(top: Path, web: Path | None = None) -> None:
    """Writes every generated file under `top`, at the place that it has in the checkout."""
    evidence, out = Evidence.read(RESULTS), top / "results"
    figures = answers.figures(evidence)
    shutil.rmtree(tables := out / "tables", ignore_errors=True)

    write_csvs(filled_tables(evidence.records, sections(evidence.records)), evidence.speeds, tables / "every-cell")
    three = {
        "nan_incidence": [cited.incidence(evidence)],
        "throughput": cited.throughput(evidence),
        "wer": [cited.wer(evidence)],
    }
    for name, some in three.items():
        write_text(
            tables / f"{name}.tex", "% Needs \\usepackage{booktabs,longtable}.\n" + "".join(each.latex for each in some)
        )
        figures[name] = markdown_blocks(*(each.markdown for each in some))

    blocks, plots = recipe_blocks(evidence)
    real, real_plots, pages = real_size.page_parts(evidence)
    for name, text in (pages | {plot.name: plot.svg for plot in (*plots, *real_plots)}).items():
        write_text(tables / name, text)
    write_text(out / "real-size.md", part("real-size").format_map(figures | real))

    shown = ramp_plot_name(evidence.ramps["w2v2_conformer"].counted[0].parent)
    picture = next(plot for plot in plots if plot.name == shown)
    figures |= {"gpu": cited.of_gpus(evidence), "costs": costs.remedy_costs(evidence)}
    figures["picture"] = picture.markdown("tables/")
    matrix = remedy_matrix(evidence.on_grid, linked=False, fewest=2, without=["avec_av"])  # avec_ao's bug again
    write_text(out / "README.md", part("results").format_map(figures | {"matrix": matrix}))
    if web:
        page = part("results").format_map(figures | {"matrix": remedy_matrix(evidence.on_grid, linked=True)})
        write_text(web, web_page(page, [*plots, *real_plots], "tables/", evidence.on_grid))

    findings = part("findings").format_map(figures)
    write_text(out / "verdicts.txt", as_plain_text(findings).rstrip() + "\n")
    for recipe, block in (blocks | {FINETUNING: real["finetuning"]}).items():
        fill(Path("recipes", recipe, "README.md"), {"": block}, top)
    measured = {each.name: each.markdown for each in evidence.benchmarks}
    fill(Path("README.md"), measured | {"": f"{picture.markdown('results/tables/')}\n{findings}"}, top)
    fill(Path("docs/benchmarks.md"), measured, top)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path, help="records, or folders of cells such as out/cells/grid")
    parser.add_argument("--web", action="store_true", help="also write results/report.html, which is not committed")
    options = parser.parse_args()
    try:
        for place in options.records:
            add(place)
        generate(RESULTS.parent, RESULTS / "report.html" if options.web else None)
    except InputError as error:
        sys.exit(f"nanbench: {error}")


if __name__ == "__main__":
    main()
