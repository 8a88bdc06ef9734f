import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_records import run, seeds

RELEASED = Path(__file__).parents[2] / "released"


def rows(text):
    return list(csv.DictReader(text.splitlines()))


def test_the_three_tables_have_a_column_for_each_of_the_six_cells(report):
    files = report(*seeds("reported", "fp16", None, 90, 30), *seeds("fixed", "bf16", 10, 12, 20))
    assert "| nominal |  |  | 1/3, 1 collapsed |  | 0/3 |  |" in files["nan_incidence.md"]
    assert "| nominal |  |  | 60.0 (30.0–90.0), 2 of 3 |  | 12.0 (10.0–20.0) |  |" in files["wer.md"]


@pytest.mark.parametrize(("wers", "captions"), [((10, 20), ["0, 1"]), ((10,), ["0, 1", "0"])])
def test_tables_share_a_caption_only_where_it_is_true_of_both(report, wers, captions):
    files = report(*seeds("soft_cap", "fp16", 10, 20, stress=2), *seeds("soft_cap", "fp16", *wers, stress=3))
    assert re.findall(r"Seeds: (.*?)\.", files["remedies.md"]) == captions
    assert files["remedies.tex"].count("Seeds: ") == 2


def test_forks_short_budgets_and_busy_machines_are_marked(report):
    files = report(run(precision="fp32", budget=5, other_busy_cores=1), run(budget=5, parent={"key": "k", "update": 3}))
    assert "| nominal, 5 of 100 updates | 0/1 |  | 0/1† |" in files["nan_incidence.md"]
    assert "| 50‡ |" in files["throughput.md"]
    assert [line["fork"] for line in rows(files["main.csv"])] == ["False", "True"]


def test_a_users_text_stays_text(report):
    files = report({"recipe": r"=a|b_&\input{x}<i>"})
    assert r"=a\|b\_\&\\input{x}\<i\>" in files["wer.md"]
    assert r"=a\textbar{}b\_\&\textbackslash{}input\{x\}\textless{}i\textgreater{}" in files["wer.tex"]
    assert rows(files["wer.csv"])[0]["recipe"].startswith("'=a|")


def test_every_damaged_record_is_named_and_no_table_is_written(report, tmp_path):
    message = report({}, '{"format": 1, "reci', {"outcome": "fine"}, {"format": 99}, fails=True)
    assert all(
        text in message for text in ("1.json, line 1: damaged", '2.json: "outcome" cannot be', "3.json: format 99")
    )
    assert not (tmp_path / "wer.md").exists()


def test_a_users_text_stays_text_in_the_web_page_which_fetches_nothing(report):
    name = "</script><img src=x> $a$ ![b](c)"
    curves = {"held_out_curve": [[10, 2.0], [20, 1.0]], "peaks": {"attention_score": 9e4}}
    files = report(*seeds("reported", "fp16", None, 20, recipe=name, **curves))
    page = files["report.html"]
    assert "<img src=x" not in page and page.count("</script>") == 2
    assert {address[:18] for address in re.findall(r'<\w+ [^>]*src="([^"]*)', page)} == {"data:image/svg+xml"}


def test_each_cell_of_the_web_page_has_its_worst_outcome_and_leads_to_its_runs(report):
    files = report(*seeds("reported", "fp16", None, 20), *seeds("fixed", "fp16", 90, 20), run("fixed", "bf16"))
    page = files["report.html"]
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    cells = {
        (outcome, *(data["runs"][name]["key"] for name in data["cells"][cell]["runs"]))
        for outcome, cell in re.findall(r'class="(\w+)"><a href="#cell=(\w+)', page)
    }
    assert cells == {
        ("nan", "reported-fp16-0", "reported-fp16-1"),
        ("collapsed", "fixed-fp16-0", "fixed-fp16-1"),
        ("trained", "fixed-bf16-0"),
    }
    assert {view["key"] for view in data["runs"].values()} == {key for _, *keys in cells for key in keys}


def test_bf16_true_has_a_table_of_its_own_and_leaves_the_three_as_they_are(report):
    usual = seeds("reported", "bf16", 10, 12, 20)
    before = report(*usual)
    use = {"weight_use": {"unchanged_share": 0.9, "bytes_each": 8}}
    after = report(*usual, *seeds("reported", "bf16-true", 40, 41, 45, **use), *seeds("kahan", "bf16-true", 10, 11, 15))
    for name in ("main.csv", "wer.csv", "nan_incidence.csv", "wer.md", "nan_incidence.md", "throughput.md"):
        assert after[name] == before[name]
    assert "remedies.md" not in after and len(rows(after["bf16_true.csv"])) == 6
    assert re.search(r"11.0 \(10.0–15.0\) \| -30.0 .*\n.*41.0 \(40.0–45.0\) \|  \| 90% \| 8 \|", after["bf16_true.md"])


@pytest.mark.parametrize(("other", "times"), [({}, 1), ({"hardware": "A100", "gpu": {}}, 0)])
def test_a_page_says_its_hardware_once_unless_its_tables_differ_in_it(report, other, times):
    page = report(*seeds("reported", "fp16", None, 20), run("fixed", **other))["README.md"]
    top, _, tables = page.partition("\n## ")
    assert top.count("Hardware:") == times
    assert tables.count("Hardware:") == (0 if times else tables.count("Seeds:"))


def test_a_report_takes_its_list_from_stdin_and_loads_no_torch(tmp_path):
    without_torch = "import sys; from nanbench.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    paths = "".join(f"{path}\n" for path in RELEASED.glob("*/*/record.json"))
    command = [sys.executable, "-c", without_torch, "report", "-", "--out", tmp_path]
    subprocess.run(command, check=True, input=paths, text=True)
    assert len(rows((tmp_path / "main.csv").read_text())) == paths.count("\n") == 4
