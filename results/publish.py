"""Copies records here, and regenerates every published table, plot and figure from what is here."""

import argparse
import re
import shutil
import sys
import textwrap
from functools import partial
from pathlib import Path

import real_size
from evidence import Evidence
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from scaling import Scaling

from nanbench.bench.analysis.memory import MEMORY_FILE, Memory
from nanbench.bench.analysis.speed import SPEED_FILE, Speed
from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.run_spec import digest
from nanbench.bench.privacy import public
from nanbench.bench.records import RECORD_FILE, Record
from nanbench.bench.report.benchmark import BENCHMARK_FILE, Benchmark
from nanbench.bench.report.cause_tables import cause_table
from nanbench.bench.report.chapters import THREE_TABLES
from nanbench.bench.report.citation import BIBTEX
from nanbench.bench.report.csv_files import csv_files
from nanbench.bench.report.findings import ending, findings_paragraphs, findings_table
from nanbench.bench.report.formats import markdown_blocks
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.report.plots import Plot
from nanbench.bench.report.web import web_page
from nanbench.errors import InputError
from nanbench.files import read_json, write_json, write_text

RESULTS = Path(__file__).parent
_MARKED = re.compile(r"(<!-- figures(?:: ([\w-]+))? -->\n).*?(?=<!-- /figures -->)", re.DOTALL)
_KINDS = {
    RECORD_FILE: ("records", Record),
    SPEED_FILE: ("speed", Speed),
    MEMORY_FILE: ("memory", Memory),
    CHECKS_FILE: ("checks", GpuChecks),
    BENCHMARK_FILE: ("benchmarks", Benchmark),
}


def add(place: Path) -> None:
    for path in sorted(path for name in _KINDS for path in place.rglob(name)) if place.is_dir() else [place]:
        folder, kind = _KINDS.get(path.name, _KINDS[RECORD_FILE])
        stored = kind.read(path)  # which refuses a damaged one
        target = RESULTS / folder / stored.published_path
        if isinstance(stored, Record):
            target = _place_for(stored, target)
        write_json(target, public(read_json(path)))


def _place_for(record: Record, usual: Path) -> Path:
    """A timing replaces the one before it. A run never replaces another, such as one on other data."""
    if not usual.exists():
        return usual
    published = Record.read(usual)
    if (published.data.identity, published.code) == (record.data.identity, record.code) and published.repeats(record):
        return usual
    mark = digest([record.data.identity, record.code, record.updates, record.curves])
    return usual.with_name(usual.name.removesuffix(f"{record.key}.json") + f"{mark[:6]}-{record.key}.json")


def _pages(evidence: Evidence, scaling: Scaling) -> Environment:
    """The pages' own sentences are in parts/. tests/bench/report/test_claims.py holds them to the records."""
    pages = Environment(
        loader=FileSystemLoader(RESULTS / "parts"), undefined=StrictUndefined, keep_trailing_newline=True
    )
    chapters = evidence.main.on_one_page
    pages.globals |= {
        "chapters": chapters,
        "hardware": evidence.main.shared_hardware,
        "findings": findings_table(evidence.emulated).without_hardware(),
        "ending": lambda *cell: ending(evidence.runs(*cell)),
        "bf16_true_wer": partial(real_size.bf16_true_wer, evidence),
        "picture": next(plot for plot in chapters["causes"].plots if plot.name.startswith("w2v2-conf")),
        "scaling": scaling,
        "bibtex": BIBTEX,
    }
    return pages


def _recipe_block(evidence: Evidence, recipe: str) -> str:
    causes = cause_table(evidence.rows(recipe), evidence.emulated)
    if not causes.lines:
        return "No published run of the main experiment has ended in NaN with this recipe.\n"
    return causes.markdown


def _against_upstream(evidence: Evidence, recipe: str) -> str:
    (table,) = (each.lines for each in evidence.benchmarks if each.name == "upstream-layers")
    differences = [float(value) for line in table if line[0] == recipe for value in line[2:4]]
    if not differences:
        return ""
    return (
        "In fp32, our layers' outputs and gradients [differ from "
        "upstream's](../../docs/benchmarks.md#against-upstreams-layers) "
        f"by at most {max(differences):.0e} of the largest value.\n"
    )


def fill(page: Path, blocks: dict[str, str], top: Path) -> None:
    """Between each pair of marks in a page that is otherwise written by hand. A mark without a name takes `""`."""

    def filled(mark: re.Match[str]) -> str:
        name = mark[2] or ""
        if name not in blocks:
            raise InputError(f"{page}: nothing named {name} is published. Run that benchmark, and publish it.")
        return mark[1] + blocks[name]

    write_text(top / page, _MARKED.sub(filled, (RESULTS.parent / page).read_text()))


def _table_files(evidence: Evidence, scaling: Scaling, plots: list[Plot]) -> dict[str, str]:
    """Returns the files of results/tables/, by name."""
    main = evidence.main
    files = {name: text for name, text in csv_files(main.measured, main.sections).items() if text.strip()}
    files |= {f"{name}.tex": main.chapters[name].latex for name in (*THREE_TABLES, "remedies", "bf16_true")}
    files |= {plot.name: plot.svg for plot in plots}
    files |= {plot.name: plot.svg for chapter in main.chapters.values() for plot in chapter.plots}
    return files | real_size.layer_pages(evidence) | {"scaling.csv": scaling.csv}


def generate(top: Path) -> None:
    """Writes every generated file under `top`, at the place that it has in the checkout."""
    evidence = Evidence.read(RESULTS)
    scaling = Scaling(evidence.scaling, RESULTS)
    pages = _pages(evidence, scaling)
    out = top / "results"
    plots = {"headroom_plot": real_size.headroom_plot(evidence), "scaling_plot": scaling.plot}
    files = _table_files(evidence, scaling, list(plots.values()))
    shutil.rmtree(out / "tables", ignore_errors=True)
    for name, text in files.items():
        write_text(out / "tables" / name, text)

    write_text(out / "real-size.md", pages.get_template("real-size.md").render(real_size.page_parts(evidence) | plots))
    write_text(out / "README.md", pages.get_template("results.md").render())
    write_text(out / "report.html", web_page(evidence.main))
    paragraphs = findings_paragraphs(findings_table(evidence.emulated))
    write_text(out / "verdicts.txt", "\n".join(f"{textwrap.fill(text, 100)}\n" for text in paragraphs))

    measured = {each.name: each.markdown for each in evidence.benchmarks}
    for recipe in (name for name in recipe_files() if (RESULTS.parent / "recipes" / name).is_dir()):
        blocks = _recipe_block(evidence, recipe), _against_upstream(evidence, recipe)
        fill(Path("recipes", recipe, "README.md"), {"": markdown_blocks(*blocks)}, top)
    fill(Path("README.md"), measured | {"": pages.get_template("front.md").render()}, top)
    fill(Path("docs/benchmarks.md"), measured, top)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path, help="records, or folders of cells such as out/cells/grid")
    options = parser.parse_args()
    try:
        for place in options.records:
            add(place)
        generate(RESULTS.parent)
    except InputError as error:
        sys.exit(f"nanbench: {error}")


if __name__ == "__main__":
    main()
