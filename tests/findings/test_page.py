"""A watched run's page, in a real browser."""

from dataclasses import replace

import pytest
from browser import DESK, PHONE, chromium, is_on_screen, opened, scrolls_sideways

from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Finding
from nanbench.findings.ledger import RECOVERY, Findings
from nanbench.findings.page import write_page

pytestmark = [pytest.mark.slow, pytest.mark.libraries]
OVERFLOW = Diagnosis(
    ok=False,
    precision="fp16",
    explanation="bmm overflows: its result reaches 108,673, past fp16's limit of 65,504. <img src=x> $data",
    phase="forward",
    module="encoder.layers.11.self_attention.a_module_with_a_long_name",
    op="bmm",
    location="train.py:16",
    fails_in_fp32=False,
    remedies=["use fp32 throughout"],
)
NAN = Finding(107, "nonfinite", "forward", OVERFLOW)
GROWTH = Finding(40, "growth", "forward", replace(OVERFLOW, explanation="It doubles every 10 updates.", remedies=[]))
MEND = "It ran that layer in fp32. To keep that, paste:\nnanbench.Remedy.from_json('" + "x" * 150 + "').apply(model)"
CURVES = {
    "loss": [(update, 5 / update if update < 107 else float("nan")) for update in range(1, 121)],
    "loss scale": [(update, 65536.0 / 2 ** max(0, update - 107)) for update in range(1, 121)],
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.mark.parametrize("screen", [DESK, PHONE], ids=["desk", "phone"])
def test_a_nan_is_told_first_and_marked_at_its_update(browser, tmp_path, screen):
    write_page(tmp_path / "report.html", Findings([NAN], watched=True), CURVES)
    with opened(browser, tmp_path / "report.html", screen) as page:
        assert is_on_screen(page.locator(".verdict")) and is_on_screen(page.locator(".failure h3"))
        assert OVERFLOW.explanation in page.locator(".failure dd").all_inner_texts()
        assert [text.split()[-1] for text in page.locator(".mark").all_text_contents()] == ["107", "107"]
        assert "65,536" in page.locator("svg[aria-label='loss scale'] text").all_text_contents()
        assert not scrolls_sideways(page)


@pytest.mark.parametrize("screen", [DESK, PHONE], ids=["desk", "phone"])
def test_several_findings_and_a_failed_mend_stand_above_the_curves(browser, tmp_path, screen):
    mended = replace(NAN, step=90, mended=MEND, was_mended=True)
    write_page(tmp_path / "report.html", Findings([GROWTH, mended, NAN], watched=True, recovered=False), CURVES)
    with opened(browser, tmp_path / "report.html", screen) as page:
        headings = page.locator("article h3").all_inner_texts()
        assert [heading.split()[1] for heading in headings] == ["40,", "90,", "107,"]
        assert page.locator("article pre").inner_text() == MEND.partition("\n")[2]
        assert is_on_screen(page.get_by_text(RECOVERY[False]))
        assert page.locator("article").last.bounding_box()["y"] < page.locator("svg").first.bounding_box()["y"]
        assert not scrolls_sideways(page)


def test_a_run_that_was_not_seen_is_not_called_healthy(browser, tmp_path):
    texts = set()
    for watched in (True, False):
        write_page(tmp_path / "report.html", Findings(watched=watched), {})
        with opened(browser, tmp_path / "report.html") as page:
            texts.add(page.locator("main").inner_text())
    assert len(texts) == 2
