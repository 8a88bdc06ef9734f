"""What a reader does with the published page, in a real browser."""

import csv
from operator import itemgetter
from pathlib import Path

import pytest
from browser import DESK, PHONE, WIDE, chromium, is_on_screen, opened, scrolls_sideways
from made_up_records import seeds

pytestmark = pytest.mark.slow
RESULTS = Path(__file__).parents[3] / "results"
PAGE = RESULTS / "report.html"
SIX = [f"{variant} {precision}" for variant in ("reported", "fixed") for precision in ("fp32", "bf16", "fp16")]
each_screen = pytest.mark.parametrize("screen", [DESK, PHONE], ids=["desk", "phone"])


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def published_runs():
    """Returns each once, though it may stand for two cells."""
    lines = [line for name in ("main", "bf16_true") for line in csv.DictReader((RESULTS / f"tables/{name}.csv").open())]
    return [line for line in lines if line["variant"] == line["ran_as"]]


def failing_cell(page):
    row = page.locator("#nan_incidence tr", has_text="hard").filter(has_text="Conformer")
    return row.locator("[data-label='reported fp16'] a")


@pytest.mark.parametrize("screen", [DESK, WIDE], ids=["desk", "wide"])
def test_the_result_comes_first_and_all_six_columns_fit(browser, screen):
    with opened(browser, PAGE, screen) as page:
        assert all(map(is_on_screen, page.locator("#findings td.nan").all()))
        assert page.locator("#findings td.nan").count() >= 4
        assert {"reported", "fixed", "5/5"} <= set(page.locator("main > p b").all_inner_texts())
        for name in ("nan_incidence", "wer", "throughput"):
            assert page.locator(f"#{name} table").first.locator("thead th").all_inner_texts()[-6:] == SIX
        assert not scrolls_sideways(page)


@each_screen
def test_a_failing_cell_shows_its_nans_beside_the_fixed_runs_and_leads_back(browser, screen):
    cells = {("w2v2_conformer", "hard", variant, "fp16") for variant in ("reported", "fixed")}
    cell_of = itemgetter("recipe", "workload", "variant", "precision")
    hard = [line for line in published_runs() if cell_of(line) in cells]
    failed = [line for line in hard if line["outcome"] == "nan"]
    with opened(browser, PAGE, screen) as page:
        failing_cell(page).click()
        chart = page.locator("dialog svg").first
        assert is_on_screen(chart) and not scrolls_sideways(page)
        assert (chart.locator(".cross").count(), chart.locator("polyline").count()) == (len(failed), len(hard))
        marked = int(chart.locator(".mark").text_content().split()[-1].replace(",", ""))
        assert 0 <= min(int(line["ended_at"]) for line in failed) + 1 - marked < 1000
        page.get_by_role("button", name="Back").click()
        page.locator("dialog").wait_for(state="hidden")
        assert is_on_screen(failing_cell(page))


def test_the_keyboard_goes_into_a_cells_runs_and_returns_to_the_cell(browser):
    with opened(browser, PAGE) as page:
        failing_cell(page).press("Enter")
        page.locator("dialog").wait_for()
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        assert page.locator("dialog summary:focus").inner_text().startswith("seed 0")
        page.keyboard.press("Escape")
        page.locator("dialog").wait_for(state="hidden")
        assert failing_cell(page).evaluate("link => link === document.activeElement")


@pytest.mark.parametrize(("link", "suffix"), [("LaTeX", "tex"), ("CSV", "csv")])
def test_the_links_beside_a_table_give_the_published_files(browser, link, suffix):
    with opened(browser, PAGE) as page:
        with page.expect_download() as download:
            page.locator("#wer").get_by_role("link", name=link).click()
        assert download.value.path().read_text() == (RESULTS / f"tables/wer.{suffix}").read_text()
        page.locator("#wer").get_by_role("link", name="Cite").click()
        assert is_on_screen(page.locator("#cite pre", has_text="@software{nanbench"))


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("MIR-GAN", {"recipe": "mirgan"}),
        ("seed 3", {"seed": "3"}),
        ("mirgan NaN fp16 Seed 1", {"recipe": "mirgan", "seed": "1", "outcome": "nan", "precision": "fp16"}),
    ],
)
def test_the_filter_finds_just_those_runs(browser, typed, wanted):
    count = sum(wanted.items() <= line.items() for line in published_runs())
    with opened(browser, PAGE) as page:
        page.get_by_role("searchbox").fill(typed)
        assert int(page.locator("output").inner_text().split()[0]) == count > 0
        page.locator("#runs a").first.click()
        assert is_on_screen(page.locator("dialog svg").first)


def test_on_a_phone_each_cell_has_its_label(browser):
    with opened(browser, PAGE, PHONE) as page:
        cells = page.locator("#wer tbody tr").first.locator("td[data-label]").all()
        labels = [cell.evaluate("cell => getComputedStyle(cell, '::before').content") for cell in cells]
        assert labels == [f'"{name}"' for name in SIX]
        assert not scrolls_sideways(page)


def test_a_users_text_stays_text_and_a_side_experiment_stands_apart(browser, report, tmp_path):
    name = "</script><img src=x>"
    side = seeds("reported", "fp16", 30, recipe=name, key="side", settings_key="side", overrides={"optimiser.clip": 1})
    report(*seeds("reported", "fp16", None, 20, recipe=name), *side)
    with opened(browser, tmp_path / "report.html") as page:
        tables = page.locator("#nan_incidence table").all()
        assert [table.locator("td a").all_inner_texts() for table in tables] == [["1/2"], ["0/1"]]
        tables[0].locator("td a").click()
        assert page.locator("dialog h2").inner_text() == f"{name}, nominal"
