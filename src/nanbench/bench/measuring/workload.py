"""Counts what a batch of each stage asks of a device, and measures this CPU. The workflow runs it as a process."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.measuring.memory import count_stages, with_every_layer
from nanbench.bench.measuring.samples import untrained_model


def work_of(spec: RunSpec) -> dict[str, Any]:
    spec = with_every_layer(spec)
    model = untrained_model(spec)
    stages = filter(None, (spec.config.pretraining, spec.config))
    counts = list(count_stages(spec, model, torch.device("cuda", 0), most=1))
    batches = [
        [
            value / (stage.batches.accumulate * stage.batches.enlarge)
            for value in (each.flops, each.moved_bytes, each.operations)
        ]
        for stage, each in zip(stages, counts, strict=True)
    ]
    parameters = sum(weight.numel() for weight in model.parameters())
    return {"batches": batches, "peak_bytes": max(each.peak_bytes for each in counts), "parameters": parameters}


def _seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(30):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return sorted(times)[len(times) // 4]


def cpu_speed() -> list[float]:
    """Returns what one core does in a second: arithmetic, bytes moved, and operations with their backward pass."""
    square = torch.randn(256, 256)
    long = torch.randn(2**18)
    small = torch.nn.Sequential(*[torch.nn.Linear(4, 4)] * 20)
    return [
        2 * square.numel() * len(square) / _seconds(lambda: square @ square),
        2 * long.nbytes / _seconds(long.sigmoid),
        20 * 5 / _seconds(lambda: small(torch.ones(2, 4)).sum().backward()),
    ]


def main() -> None:
    """Prints a line of JSON for this CPU, and one for each run that standard input names."""
    torch.set_num_threads(1)
    answers, sys.stdout = sys.stdout, sys.stderr  # a model may print
    print(json.dumps(cpu_speed()), file=answers, flush=True)
    for line in sys.stdin:
        try:
            work = work_of(RunSpec.of(**json.loads(line)))
        except Exception as error:  # anyone's model may do what fake tensors cannot
            work = {"problem": f"{type(error).__name__}: {error}".splitlines()[0]}
        print(json.dumps(work), file=answers, flush=True)


if __name__ == "__main__":
    main()
