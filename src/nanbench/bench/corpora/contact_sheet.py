"""A picture of the mouth crops, for a person to check."""

from pathlib import Path

import cv2
import numpy as np

from nanbench.bench.corpora.store import Corpus
from nanbench.files import atomic

_CLIPS = 24
_FRAMES = 6
_CLIPS_ACROSS = 2


def write_contact_sheet(corpus: Corpus, path: Path) -> None:
    """Frames spread over each clip, for clips spread over the corpus."""
    clips = [(split, index) for split in (corpus.train, corpus.validation, corpus.test) for index in range(len(split))]
    strips = []
    for position in np.linspace(0, len(clips) - 1, min(_CLIPS, len(clips))).astype(int):
        split, index = clips[position]
        mouths = split.mouths(index)
        strip = np.hstack(list(mouths[np.linspace(0, len(mouths) - 1, _FRAMES).astype(int)]))
        strip = np.pad(strip, ((18, 0), (0, 8)), constant_values=255)
        cv2.putText(strip, split.ids[index], (2, 13), cv2.FONT_HERSHEY_PLAIN, 1, 0)
        strips.append(strip)
    strips += [np.full_like(strips[0], 255)] * (-len(strips) % _CLIPS_ACROSS)
    rows = [np.hstack(strips[first : first + _CLIPS_ACROSS]) for first in range(0, len(strips), _CLIPS_ACROSS)]
    with atomic(path) as partial:
        partial.write_bytes(cv2.imencode(".png", np.vstack(rows))[1].tobytes())
