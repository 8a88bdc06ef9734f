"""What `nanbench watch` adds to a healthy run's time and peak memory. Run it alone.

One training runs in two processes, of which one is watched. They take turns, so drift in the machine touches both.
"""

import argparse
import hashlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from keeping import keep

TURN = 10  # updates
WIDTH = 112


def peak_mb() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def train(updates: int, clips: int, width: int) -> None:
    """A Conformer on clips of 75 frames. Its logits are in fp16, so the scaler skips an update now and then."""
    import torch
    import torchaudio
    from torch import nn

    from nanbench.bench.runtime import machine

    torch.set_num_threads(1)
    torch.manual_seed(0)
    machine.keep_freed_memory()  # as a GPU's allocator does; page faults would drown the difference
    encoder, head = torchaudio.models.Conformer(width, 4, 4 * width, 4, 15, 0.1), nn.Linear(width, 29)
    weights, sounds = [*encoder.parameters(), *head.parameters()], torch.randn(29, width)
    optimizer, scaler = torch.optim.AdamW(weights, 1e-4), torch.amp.GradScaler("cpu", growth_interval=50)
    lengths, letter_counts, skips, before = torch.full((clips,), 75), torch.full((clips,), 15), 0, peak_mb()
    for _ in range(updates // TURN):
        input()
        started = time.perf_counter()
        for _ in range(TURN):
            letters = torch.randint(1, 29, (clips, 15))
            frames = sounds[letters.repeat_interleave(5, 1)] + 4 * torch.randn(clips, 75, width)
            log_probs = head(encoder(frames, lengths)[0]).half().float().log_softmax(-1).transpose(0, 1)
            optimizer.zero_grad()
            scaler.scale(nn.functional.ctc_loss(log_probs, letters, lengths, letter_counts)).backward()
            scaler.unscale_(optimizer)
            skips += not nn.utils.clip_grad_norm_(weights, 1).isfinite()
            scaler.step(optimizer)
            scaler.update()
        print(time.perf_counter() - started, flush=True)
    digest = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in weights)).hexdigest()
    print(peak_mb(), peak_mb() - before, skips, sum(weight.numel() for weight in weights), digest, flush=True)


def compare(updates: int, clips: int, width: int, folder: str) -> None:
    from nanbench.findings.ledger import FINDINGS_FILE, Findings

    script = [sys.executable, __file__, "--train", f"--updates={updates}", f"--clips={clips}", f"--width={width}"]
    commands = script, [sys.executable, "-m", "nanbench", "watch", "--out", folder, "--", *script]
    sides = [subprocess.Popen(each, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for each in commands]
    seconds = [0.0, 0.0]
    for turn in range(updates // TURN):
        for side in (0, 1) if turn % 2 else (1, 0):
            print(file=sides[side].stdin, flush=True)
            seconds[side] += float(sides[side].stdout.readline())
    (peak, rise, skips, parameters, digest), watched = (side.stdout.read().split() for side in sides)
    found = Findings.read(Path(folder, FINDINGS_FILE))
    if any(side.wait() for side in sides) or not found.watched or found.notes or found.findings:
        sys.exit(f"The run was not healthy, or not watched to its end: {found}")
    measures = {
        "time, s": seconds,
        "peak memory of the process, MB": (float(peak), float(watched[0])),
        "of which the training took, MB": (float(rise), float(watched[1])),
    }
    lines = [[name, f"{bare:.1f}", f"{own:.1f}", f"{own / bare - 1:+.1%}"] for name, (bare, own) in measures.items()]
    keep(
        "watch-cost" if width == WIDTH else "watch-cost-wide",
        [["", "without the watch", "with it", "added"], *lines],
        f"One run of {updates:,} updates, of which the scaler skipped {skips}. "
        f"A Conformer of width {width} and {int(parameters) / 1e6:.1f}M "
        f"parameters, on synthetic batches of {clips} clips. "
        f"The final weights {'were the same, bit for bit' if digest == watched[-1] else 'DIFFERED'}.",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--width", type=int, default=WIDTH)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.updates, options.clips, options.width)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(options.updates, options.clips, options.width, folder)


if __name__ == "__main__":
    main()
