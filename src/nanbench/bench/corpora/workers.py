"""Building shards in worker processes, which no clip can bring down for good."""

import multiprocessing
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanbench.bench.corpora.clip import Clip
from nanbench.bench.corpora.segments import Cuttings, by_recording
from nanbench.bench.corpora.shards import Shard, try_clip
from nanbench.bench.progress import progress
from nanbench.errors import InputError


def _end_with_parent() -> None:
    """A worker would otherwise outlive a killed parent, waiting for work for ever."""

    def wait(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, args=(multiprocessing.parent_process(),), daemon=True).start()


@contextmanager
def _pool(jobs: int) -> Iterator[Executor]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), initializer=_end_with_parent)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _kills_its_worker(clip: Clip, cuttings: Cuttings) -> bool:
    with _pool(1) as pool:
        return isinstance(pool.submit(try_clip, clip, cuttings).exception(), BrokenProcessPool)


def _in_hand(shards: list[Shard], cuttings: Cuttings) -> list[Clip]:
    markers = [(shard, shard.marker(cuttings)) for shard in shards]
    return [shard.clips[int(marker.read_text() or 0)] for shard, marker in markers if marker.exists()]


def build_shards(name: str, shards: list[Shard], out: Path, jobs: int) -> None:
    total = sum(len(shard.clips) for shard in shards)
    wanted = [shard for shard in shards if not shard.is_done()]
    cuttings = Cuttings(out / ".cuttings")
    deadly: set[str] = set()
    recordings = by_recording(clip for shard in wanted for clip in shard.clips)
    shutil.rmtree(cuttings.folder, ignore_errors=True)
    cuttings.folder.mkdir(parents=True)
    try:
        with progress(f"prepare {name}", total) as show:
            while wanted:
                done = total - sum(len(shard.clips) for shard in wanted)
                to_cut = recordings
                recordings = []
                try:
                    with _pool(jobs) as pool:
                        list(pool.map(cuttings.cut, to_cut))
                        futures = {pool.submit(shard.build, cuttings, deadly): shard for shard in wanted}
                        for future in as_completed(futures):
                            future.result()
                            done = done + len(futures[future].clips)
                            show(done, "clips")
                    return
                except BrokenProcessPool:
                    wanted = [shard for shard in wanted if not shard.is_done()]
                    found = {clip.id for clip in _in_hand(wanted, cuttings) if _kills_its_worker(clip, cuttings)}
                    if not (found - deadly or to_cut):
                        raise InputError(
                            f"{name}: a worker died, perhaps for lack of memory. Run again with fewer --jobs."
                        ) from None
                    deadly |= found
    finally:
        shutil.rmtree(cuttings.folder, ignore_errors=True)
