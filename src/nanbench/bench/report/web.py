"""The report as one HTML file that needs nothing else."""

import base64

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from nanbench import __version__
from nanbench.bench.analysis.margins import FP16_LIMIT
from nanbench.bench.report.chapters import Report
from nanbench.bench.report.citation import BIBTEX, commits_of
from nanbench.bench.report.csv_files import csv_files
from nanbench.bench.report.findings import systems_without_nan
from nanbench.bench.report.run_views import RunViews

_SHORT_TITLES = {"findings": "Result", "wer": "WER", "differences": "Differences", "bf16_true": "bf16-true"}


def _data_address(text: str, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode()).decode()}"


def _templates() -> Environment:
    """The charts and the basic style are those of the watch's page."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(__package__), PackageLoader("nanbench.findings")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["data_address"] = _data_address
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def web_page(report: Report) -> str:
    views = RunViews(report.sections)
    csv = csv_files(report.measured, report.sections)
    csv["findings.csv"] = csv["main.csv"]
    page = _templates().get_template("report.html")
    return page.render(
        report=report,
        short_titles=_SHORT_TITLES,
        csv=csv,
        name_of_cell=views.name_of_cell,
        data={"runs": views.runs, "cells": views.cells, "fp16Limit": FP16_LIMIT},
        systems_without_nan=systems_without_nan(report.sections[0]) if report.sections else [],
        bibtex=BIBTEX,
        commits=commits_of(report.measured.records),
        version=__version__,
    )
