"""The published pages are what the published records give."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import publish
import pytest
from made_up_records import BASE

from nanbench.bench.report.captions import QUOTE_MARK
from nanbench.errors import InputError

RESULTS = publish.RESULTS


def test_everything_published_is_what_the_published_records_give(tmp_path, cli):
    publish.generate(top := tmp_path / "top")
    made = {path.relative_to(top): path.read_text() for path in top.rglob("*.*")}
    assert [str(name) for name, text in made.items() if (RESULTS.parent / name).read_text() != text] == []
    assert {path.relative_to(RESULTS.parent) for path in RESULTS.glob("tables/*.*")} <= set(made)
    assert sum(name.name == "README.md" for name in made) == 11
    assert cli("verdicts") == made[Path("results/verdicts.txt")]


def test_a_page_is_not_written_with_a_benchmark_that_is_missing(tmp_path):
    with pytest.raises(InputError, match="nothing named upstream-layers is published"):
        publish.fill(Path("docs/benchmarks.md"), {}, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_published_latex_tables_compile(tmp_path):
    tables = "".join(path.read_text() for path in RESULTS.glob("tables/*.tex"))
    opening = r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{tables}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], cwd=tmp_path, check=True)
    assert (tmp_path / "paper.pdf").stat().st_size


@pytest.mark.parametrize(
    ("change", "kept"),
    [({}, 1), ({"data": BASE["data"] | {"fingerprint": "0" * 16}}, 2), ({"code": "edited"}, 2), ({"updates": 1}, 2)],
)
def test_publishing_replaces_no_other_run(tmp_path, monkeypatch, change, kept):
    monkeypatch.setattr(publish, "RESULTS", tmp_path / "results")
    for record in (BASE, BASE | change, BASE | change):
        (tmp_path / "record.json").write_text(json.dumps(record))
        publish.add(tmp_path / "record.json")
    assert len(list(tmp_path.glob(f"results/records/*/*/*/*-{BASE['key']}.json"))) == kept


def test_a_published_run_is_marked_as_quoted_in_a_users_report(cli, tmp_path):
    (tmp_path / "record.json").write_text(json.dumps(BASE))
    quoted = min(RESULTS.glob("records/*/librispeech/*/fixed-bf16-*.json"))
    said = cli("report", tmp_path / "record.json", quoted, "--out", tmp_path)
    lines = csv.DictReader((tmp_path / "main.csv").open())
    assert {line["corpus"]: line["quoted"] for line in lines} == {BASE["corpus"]: "False", "librispeech": "True"}
    for text in (said, (tmp_path / "wer.md").read_text()):
        assert [QUOTE_MARK in line for line in text.splitlines() if "nominal" in line] == [False, True]
