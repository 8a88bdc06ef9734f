"""Writing a report's files."""

from pathlib import Path

from nanbench.bench.report.chapters import THREE_TABLES, Report
from nanbench.bench.report.csv_files import csv_files
from nanbench.bench.report.formats import markdown_blocks, markdown_text
from nanbench.bench.report.summary import section_summary
from nanbench.bench.report.web import web_page
from nanbench.files import write_text


def write_report(report: Report, out: Path) -> str:
    """The last file to be written is summary.txt, whose text is returned."""
    files = csv_files(report.measured, report.sections)
    for name, chapter in report.chapters.items():
        files[f"{name}.md"] = markdown_blocks(f"## {chapter.title}\n", chapter.markdown() or "No run has any.\n")
        files |= {f"{name}.tex": chapter.latex} | {plot.name: plot.svg for plot in chapter.plots}
    pages = [f"## {each.title}\n\n{each.markdown()}" for name, each in report.shown.items() if name != "margins"]
    hardware = markdown_text(report.shared_hardware)
    summary = "\n".join(map(section_summary, report.sections))
    files |= {
        "README.md": markdown_blocks("# Results\n", hardware and f"{hardware}\n", *pages),
        "report.html": web_page(report),
        "summary.txt": summary,
    }
    unshown = {*report.chapters, "pretraining_sweep"} - {*report.shown, *THREE_TABLES}
    for name, text in files.items():
        stem = Path(name).stem
        if stem in unshown and not (name == f"{stem}.csv" and text.strip()):
            (out / name).unlink(missing_ok=True)  # or an earlier report's would pass for this one's
        else:
            write_text(out / name, text)
    return summary
