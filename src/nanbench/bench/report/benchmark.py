"""benchmark.json: what one of the scripts in benchmarks/ measured, and where."""

from pathlib import Path

from pydantic import Field

from nanbench.bench.config.settings import validated
from nanbench.bench.records import Part
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.files import read_json, require_format, write_json

FORMAT = 1
BENCHMARK_FILE = "benchmark.json"


class Benchmark(Part):
    format: int = FORMAT
    name: str = Field(pattern=r"^[a-z]+(-[a-z]+)*$")
    lines: list[list[str]]  # of its table
    note: str
    printed: str  # a tool's own output
    hardware: str
    versions: dict[str, str]
    commit: str | None

    @classmethod
    def read(cls, path: Path) -> "Benchmark":
        require_format(path, stored := read_json(path), FORMAT)
        return validated(cls, stored, path)

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @property
    def published_path(self) -> Path:
        return Path(f"{self.name}.json")

    @property
    def markdown(self) -> str:
        if self.printed:
            return f"```text\n{self.printed}\n```\n"
        return markdown_blocks(markdown_table(self.lines), markdown_text(f"{self.note} {self.hardware}.") + "\n")
