"""benchmark.json: what one of the scripts in benchmarks/ measured, and where."""

from pathlib import Path

from pydantic import Field

from nanbench.bench.records import Stored
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text

FORMAT = 1
BENCHMARK_FILE = "benchmark.json"


class Benchmark(Stored):
    """This is one script's table, or the output that it shows."""

    format: int = FORMAT
    name: str = Field(pattern=r"^[a-z]+(-[a-z]+)*$")
    lines: list[list[str]]  # of its table
    note: str
    printed: str  # a tool's own output
    hardware: str
    versions: dict[str, str]
    commit: str | None

    @property
    def published_path(self) -> Path:
        return Path(f"{self.name}.json")

    @property
    def markdown(self) -> str:
        if self.printed:
            return f"```text\n{self.printed}\n```\n"
        return markdown_blocks(markdown_table(self.lines), markdown_text(f"{self.note} {self.hardware}.") + "\n")
