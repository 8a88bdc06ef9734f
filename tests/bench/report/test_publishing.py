"""The published pages are what the published records give."""

import shutil
import subprocess
from pathlib import Path

import publish
import pytest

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
