"""Local Parquet files, such as a hub data set's."""

import glob
import re
from pathlib import Path

from nanbench.bench.corpora.clip import Listing, split_named
from nanbench.bench.corpora.media import find_files
from nanbench.bench.corpora.sources.hub import list_rows, load


def list_clips(source: Path) -> Listing:
    if (source / "all").is_dir():  # LibriSpeech's other configurations repeat this one
        source /= "all"
    listing = Listing()
    for path in [source] if source.is_file() else find_files(source, ".parquet"):
        inside = path.relative_to(source.parent).with_suffix("")
        named = next((part for part in reversed(inside.parts) if split_named(part)), "")
        part = re.sub(r"-\d+-of-\d+.*", "", named)
        listing.containers.append(path)
        data = load(path, "parquet", data_files=glob.escape(str(path)), split="train")
        list_rows(data, str(path), f"{part}/{inside}" if part else str(inside), path.parent, listing)
    return listing
