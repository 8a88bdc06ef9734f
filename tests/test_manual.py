"""The manual's commands and links are held to the program and the files that they name."""

import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.suites import find_suite
from nanbench.bench.workflow.options import Options
from nanbench.cli import _parser

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *(page for part in ("docs", "results", "recipes/*") for page in sorted(ROOT.glob(f"{part}/*.md"))),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def commands(page):
    """Of its shell blocks, and those in its text that are whole enough to name a script."""
    for token in tokens(page):
        is_block = token.type == "fence" and token.info == "sh"
        if is_block or (token.type == "code_inline" and re.match(r"nanbench .*\.py$", token.content)):
            text = re.sub(r"\[(--[^]]*)\]", r"\1", token.content.replace("\\\n", " "))
            yield from (
                ["1" if word == "N" else word for word in shlex.split(line, True)] for line in text.splitlines()
            )


@each_page
def test_its_commands_have_only_flags_suites_and_scripts_that_exist(page):
    for words in commands(page):
        for word in words:
            if re.match(r"(benchmarks|tests|envs|\.ci)/|results/.*py$", word):
                assert (ROOT / word).exists()
        if "--config" in words:
            config = dict(word.split("=") for word in words if re.match(r"(?!slurm_)\w+=", word))
            if not (suite := Options(**config).suite).endswith(".yaml"):
                find_suite(suite)
        elif program := next((word for word in words if word in ("nanbench", "pack")), None):
            options = _parser().parse_args(words[words.index(program) + 1 :])
            assert getattr(options, "recipe", "toy") in ("toy", *recipe_files())


@each_page
def test_its_links_lead_to_a_file_and_a_heading(page):
    for token in tokens(page):
        address = token.attrs.get("href") or token.attrs.get("src")
        if address and not address.startswith("https://"):
            file, _, anchor = address.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), address
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], address


@pytest.mark.parametrize(("page", "most"), [("README.md", 1000), ("results/README.md", 2500)])
def test_the_front_pages_stay_short(page, most):
    assert sum(bool(re.search(r"\w", word)) for word in (ROOT / page).read_text().split()) <= most
