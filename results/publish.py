"""Copies records here, and regenerates every published table, plot and figure from what is here."""

import argparse
import re
import shutil
import sys
from collections import Counter, defaultdict
from functools import partial
from itertools import chain
from pathlib import Path

import atlas
import real_size

from nanbench.bench.config.protocol import PRECISIONS, PROTOCOL
from nanbench.bench.config.suites import find_suite
from nanbench.bench.records import RECORD_FILE, Record
from nanbench.bench.report.findings import accuracy_table, headline, verdict_text
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.report.grouping import Section, sections
from nanbench.bench.report.plots import as_svg
from nanbench.bench.report.pretrained import Arm, Pretrained
from nanbench.bench.report.reading import read_records, read_speeds
from nanbench.bench.report.speed import SPEED_FILE, Speed
from nanbench.bench.report.verdicts import verdicts
from nanbench.bench.report.writing import write_report
from nanbench.errors import InputError

RESULTS = Path(__file__).parent
MEASURED = (
    "atlas",
    "pretrained",
)  # the folders of pretrained.json files: every arm on a sample, and a few on the whole
COMMAND = "snakemake --cores all --config suite=reference corpora=DIR"


def add(place: Path) -> None:
    kinds = {RECORD_FILE: ("records", Record), SPEED_FILE: ("speed", Speed), CHECKS_FILE: ("checks", GpuChecks)}
    for path in sorted(path for name in kinds for path in place.rglob(name)) if place.is_dir() else [place]:
        folder, kind = kinds.get(path.name, kinds[RECORD_FILE])
        target = RESULTS / folder / kind.read(path).published_path  # reading refuses a damaged one
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def part(name: str) -> str:
    return (RESULTS / "parts" / f"{name}.md").read_text()


def machines(records: list[Record], cells: set[tuple[str, str]]) -> str:
    counts = Counter(record.hardware for record in records if (record.corpus, record.key) in cells)
    if len(counts) == 1:
        return ""
    shares = markdown_text("; ".join(f"{count} on {hardware}" for hardware, count in counts.most_common()))
    return f" Each kind of machine has tables of its own, and is never compared with another: {shares}."


def coverage(records: list[Record]) -> str:
    published = {(record.corpus, record.key) for record in records}
    cells = {(group.corpus, cell.key): cell for group, cell in find_suite("reference")[1].cells("reference")}
    missing = [cell for key, cell in cells.items() if key not in published]
    if not missing:
        return f"All {len(cells)} cells of the `reference` suite are here.{machines(records, set(cells))}"
    dated = sum(not record.holds_under(PROTOCOL) for record in records)
    return (
        f"**The suite is not complete under protocol {PROTOCOL}.** {len(cells) - len(missing)} of its {len(cells)} "
        f"cells are here. {dated} half-precision runs in these tables are of protocol 1, whose "
        f"[sums were not quite CUDA's](../docs/protocol.md#which-records-hold).{machines(records, set(cells))}"
    )


def opening(records: list[Record]) -> str:
    gpus = sorted({record.hardware for record in records if record.precision != "fp32" and not record.emulated})
    speed = f"Only the speeds under {markdown_text('; '.join(gpus))} are a GPU's" if gpus else "No GPU was measured"
    return part("opening").format(speed=speed, coverage=coverage(records))


def figures(parts: list[Section]) -> dict[Path, str]:
    """What goes between the two `figures` comments of each page, from the checkout's top."""
    on_grid = [section for section in parts if section.labels["corpus"] == "grid"]
    on_grid.sort(key=lambda section: -len(section.records))
    pages = defaultdict[Path, list[str]](list)
    for section in on_grid:
        found, title = verdicts(section), f"### {markdown_text(section.title)}\n"
        for verdict in found:
            judged = "" if section.shows_only_wer else verdict_text(verdict)
            blocks = [title, judged, accuracy_table([verdict]), f"{markdown_text(section.caption)}\n"]
            pages[Path("recipes", verdict.recipe, "README.md")] += blocks
        if section.shows_only_wer:
            continue
        tables = headline(found, section.caption)
        picture = f"![NaN incidence by recipe and precision](results/tables/incidence-{section.slug}.svg)\n"
        pages[Path("README.md")] += [tables, picture] if section is on_grid[0] else [title, tables]
    return {page: markdown_blocks(*blocks) for page, blocks in pages.items()}


def write_real_size(records: list[Record], out: Path) -> str:
    """Writes real-size.md and what it links to. Returns the table of fine-tuning."""
    tables, measured = (
        out / "tables",
        {path: Pretrained.read(path) for path in sorted(RESULTS.glob("*/*.json")) if path.parent.name in MEASURED},
    )
    pages = {path: f"{'atlas-' * (path.parent.name == 'atlas')}{path.stem}.md" for path in measured}
    for path, each in measured.items():
        (tables / pages[path]).write_text(f"# {markdown_text(each.model)}\n\n{each.page()}")
    mapped, whole = ([path for path in measured if path.parent.name == folder] for folder in MEASURED)
    checkpoints = [measured[path] for path in mapped]
    (tables / "atlas.svg").write_text(as_svg(partial(atlas.picture, checkpoints)))
    finetuning = []
    for section in sections([record for record in records if record.recipe == real_size.FINETUNING]):
        (tables / f"held-out-{section.slug}.svg").write_text(as_svg(partial(real_size.held_out_curves, section)))
        finetuning.append(
            (
                real_size.finetuning_table(section),
                f"![The held-out loss of each run](tables/held-out-{section.slug}.svg)\n",
            )
        )
    drift = map(
        real_size.drift_table, sections([record for record in records if record.recipe != real_size.FINETUNING])
    )
    lines = [
        [
            atlas.short_name(each),
            f"{each.utterances} of {each.listed}",
            *(each.wer_text(Arm(precision)) for precision in PRECISIONS),
            f"{each.hardware}; protocol {each.protocol}",
        ]
        for each in map(measured.__getitem__, whole)
    ]
    page = part("real-size").format(
        atlas=atlas.table(checkpoints),
        links=", ".join(f"[{path.stem}](tables/{pages[path]})" for path in mapped),
        whole=markdown_table([["checkpoint", "utterances", *PRECISIONS, "hardware"], *lines]),
        whole_links=", ".join(f"[{path.stem}](tables/{pages[path]})" for path in whole),
        finetuning=markdown_blocks(*chain(*finetuning)),
        drift=markdown_blocks(*drift),
    )
    (out / "real-size.md").write_text(page)
    return markdown_blocks(*(table for table, _ in finetuning))


def generate(top: Path) -> None:
    """Writes every generated file under `top`, at the place that it has in the checkout."""
    records, out = read_records([RESULTS / "records"]), top / "results"
    shutil.rmtree(out / "tables", ignore_errors=True)
    (out / "tables").mkdir(parents=True)
    real, records = (
        [each for each in records if real_size.belongs(each)],
        [each for each in records if not real_size.belongs(each)],
    )
    finetuning = write_real_size(real, out)
    speeds = read_speeds([RESULTS / "speed"])
    checks = [
        f"{markdown_text(str(GpuChecks.read(path)))}\n" for path in sorted(RESULTS.glob(f"checks/*/{CHECKS_FILE}"))
    ]
    closing = "\n".join([part("pretrained"), *checks, part("quoted"), part("citing")])
    write_report(records, out, speeds, command=COMMAND, opening=opening(records), closing=closing, folder="tables/")
    between = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- /figures -->)", re.DOTALL)
    blocks = figures(sections(records)) | {Path("recipes", real_size.FINETUNING, "README.md"): finetuning}
    for page, block in blocks.items():
        text = between.sub(lambda _, block=block: block, (RESULTS.parent / page).read_text())
        (top / page).parent.mkdir(parents=True, exist_ok=True)
        (top / page).write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path, help="records, or folders of cells such as out/cells/grid")
    try:
        for place in parser.parse_args().records:
            add(place)
        generate(RESULTS.parent)
    except InputError as error:
        sys.exit(f"nanbench: {error}")


if __name__ == "__main__":
    main()
