"""Showing what a benchmark measured, and keeping it where results/publish.py can take it."""

import os
from pathlib import Path

OUT = Path("out/benchmarks")


def keep(name: str, lines: list[list[str]], note: str = "", *, printed: str = "", every_core: bool = False) -> None:
    # Not before: a process that a benchmark starts would inherit torch's peak memory, or spend seconds importing it.
    import torch

    from nanbench.bench.report.benchmark import BENCHMARK_FILE, Benchmark
    from nanbench.bench.runtime import machine

    hardware = machine.hardware(torch.device("cpu"))
    if every_core:  # in other processes, so this one's count of threads says nothing
        hardware = f"{hardware.rpartition(', ')[0]}, {len(os.sched_getaffinity(0))} cores"
    measured = Benchmark(
        name=name,
        lines=lines,
        note=note,
        printed=printed,
        hardware=hardware,
        versions=machine.versions(),
        commit=machine.commit(),
    )
    measured.write(OUT / name / BENCHMARK_FILE)
    print(measured.markdown)
