import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cells import FROM_SCRATCH

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.forking import is_worth_forking
from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.report.families import UNCHANGED, studies
from nanbench.bench.report.grouping import sections
from nanbench.bench.report.reading import read_records
from nanbench.bench.report.statistics import wilson_interval

RESULTS = Path(__file__).parents[3] / "results"


def rows(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize(
    ("failures", "runs", "expected"), [(0, 3, (0, 56.2)), (0, 10, (0, 27.8)), (5, 10, (23.7, 76.3))]
)
def test_wilson_intervals_match_published_values(failures, runs, expected):
    assert wilson_interval(failures, runs) == pytest.approx(expected, abs=0.06)


def test_seeds_pool_a_repeated_record_counts_once_and_a_diverged_run_has_no_wer(report):
    diverged = {"seed": 2, "outcome": "diverged", "scores": []}
    files = report({}, {}, {"seed": 1, "outcome": "stalled"}, diverged, diverged | {"precision": "fp16"})
    assert "| 1/3 (6–79%), 1 stalled | 1/1 (21–100%) |" in files["nan_incidence.md"]
    assert "| 8 of 89 | 20.0 (20.0–20.0), n=2 | diverged |" in files["wer.md"]
    assert [(row["precision"], row["runs"], row["wer"]) for row in rows(files["wer.csv"])] == [
        ("fp32", "2", "20"),
        ("fp16", "0", ""),
    ]
    assert "DIVERGED 1/3" in files["summary.txt"]


@pytest.mark.parametrize(
    "other", [{"hardware": "H100"}, {"protocol": 99}, {"settings_key": "x"}, {"stress": 30}, {"budget": 7}]
)
def test_unlike_runs_are_never_pooled(report, other):
    assert [row["runs"] for row in rows(report({}, other | {"seed": 1})["nan_incidence.csv"])] == ["1", "1"]


def test_a_gpu_record_that_does_not_say_its_switches_stands_apart(report):
    files = report({"hardware": "H100"}, {"hardware": "H100", "seed": 1, "gpu": {"tf32_products": False}})
    hardware = [row["hardware"] for row in rows(files["nan_incidence.csv"])]
    assert hardware == ["H100", "H100, with torch's default shortcuts"]


def test_short_budgets_emulation_and_busy_machines_are_marked(report):
    files = report({"budget": 5, "emulated": True, "other_busy_cores": 1, "audio_seconds_per_second": 123})
    assert "| short | 123†‡" in files["throughput.md"]
    assert all("A short budget" in files[f"wer.{ending}"] for ending in ("md", "tex"))


@pytest.mark.parametrize(
    ("table", "unfit"), [("wer", {"budget": 5}), ("throughput", {"other_busy_cores": 1, "settings_key": "x"})]
)
def test_rows_unfit_to_cite_give_way_to_their_own_recipes_better_ones_but_stay_in_the_csv(report, table, unfit):
    hasty = [unfit | {"variant": "hasty", "seed": seed} for seed in range(3)]
    hasty[0]["other_busy_cores"] = 0
    files = report({"other_busy_cores": 0}, *hasty, unfit | {"recipe": "other"})
    for ending in ("md", "tex"):
        assert "hasty" not in files[f"{table}.{ending}"] and re.search(r"(?m)^(\| )?other ", files[f"{table}.{ending}"])
    assert [row["variant"] for row in rows(files[f"{table}.csv"])] == ["fixed", "hasty", "fixed"]
    assert "hasty" in files["nan_incidence.md"]


def test_a_users_text_stays_text(report):
    files = report({"variant": r"=a|b_&\input{x}<i>"})
    assert r"=a\|b\_\&\\input{x}\<i\>" in files["wer.md"]
    assert r"=a\textbar{}b\_\&\textbackslash{}input\{x\}\textless{}i\textgreater{}" in files["wer.tex"]
    assert rows(files["wer.csv"])[0]["variant"].startswith("'=a|")


def test_every_damaged_record_is_named_and_no_table_is_written(report, tmp_path):
    message = report({}, '{"format": 1, "reci', {"outcome": "fine"}, {"format": 99}, fails=True)
    assert all(
        text in message for text in ("1.json, line 1: damaged", '2.json: "outcome" cannot be', "3.json: format 99")
    )
    assert not (tmp_path / "wer.md").exists()


def test_a_users_text_stays_text_in_the_web_page_which_fetches_nothing(report):
    name = "</script><img src=x> $a$ ![b](c)"
    page = report(*({"recipe": name, "variant": "reported", "precision": "fp16", "seed": seed} for seed in range(2)))
    assert "<img src=x" not in page["report.html"] and page["report.html"].count("</script>") == 2
    assert {address[:18] for address in re.findall(r'<\w+ [^>]*src="([^"]*)', page["report.html"])} == {
        "data:image/svg+xml"
    }
    assert "&lt;/script&gt;&lt;img src=x&gt; $a$" in next(text for name, text in page.items() if name.endswith(".svg"))


def test_everything_published_is_what_the_published_records_give(tmp_path, cli):
    import publish

    publish.generate(top := tmp_path / "top", tmp_path / "report.html")
    made = {path.relative_to(top): path.read_text() for path in top.rglob("*.*")}
    assert [str(name) for name, text in made.items() if (RESULTS.parent / name).read_text() != text] == []
    assert {path.relative_to(RESULTS.parent) for path in RESULTS.glob("tables/**/*.*")} <= set(made)
    assert sum(name.name == "README.md" for name in made) == 11
    assert cli("verdicts") == made[Path("results/verdicts.txt")]

    page = (tmp_path / "report.html").read_text()
    linked = {key for keys in re.findall(r'href="#runs=([^"]*)', page) for key in keys.split(",")}
    assert linked and linked <= set(re.findall(r'{"key":"(\w+)"', page)), "each cell of the matrix leads to its runs"


@pytest.fixture(scope="module")
def published():
    return read_records([RESULTS / "records"])


def test_every_published_ramp_that_learned_and_failed_has_an_unchanged_fork_that_fails_with_it(published):
    families = [family for part in sections(published) for study in studies(part) for family in study.families]
    forked = [family for family in families if is_worth_forking(family.parent)]
    assert forked
    for family in forked:
        again, ramp = family.changed[UNCHANGED], family.parent
        assert (again.outcome, again.updates, again.reason) == ("diverged", ramp.updates, ramp.reason)


@pytest.mark.parametrize("recipe", FROM_SCRATCH)
def test_a_recipes_healthy_loss_is_that_of_its_published_full_run(published, recipe):
    cell = Cell.of(recipe, "reported")
    losses = [run.held_out.loss for run in published if (run.corpus, run.key) == ("grid", cell.key)]
    assert losses == [pytest.approx(find_recipe(recipe)[1].healthy_loss["training"], abs=0.001)]


def test_a_report_takes_its_list_from_stdin_and_loads_no_torch(tmp_path):
    without_torch = "import sys; from nanbench.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    paths = "".join(f"{path}\n" for path in RESULTS.glob("records/*/grid/avec_ao/*.json"))
    command = [sys.executable, "-c", without_torch, "report", "-", "--out", tmp_path]
    subprocess.run(command, check=True, input=paths, text=True)
    assert {row["recipe"] for row in rows((tmp_path / "wer.csv").read_text())} == {"avec_ao"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_published_latex_tables_compile(tmp_path):
    tables = "".join(path.read_text() for path in RESULTS.glob("tables/*.tex"))
    opening = r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{tables}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], cwd=tmp_path, check=True)
    assert (tmp_path / "paper.pdf").stat().st_size
