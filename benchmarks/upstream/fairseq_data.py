"""The lists that fairseq pre-trains from, and for Speech2C the k-means codes of MFCCs, as its reporter had."""

from pathlib import Path

import numpy as np
import soundfile
import torch
import torchaudio
from sklearn.cluster import MiniBatchKMeans

CODES = 20


def write_lists(speech: Path, out: Path) -> None:
    paths = sorted(speech.rglob("*.flac"))
    sounds = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in paths]
    mfcc = torchaudio.transforms.MFCC(n_mfcc=13, melkwargs={"hop_length": 320, "n_mels": 23, "center": False})
    frames = [mfcc(sound).T.numpy() for sound in sounds]
    clusters = MiniBatchKMeans(CODES, random_state=0).fit(np.concatenate(frames))
    out.mkdir(parents=True, exist_ok=True)
    (out / "dict.km.txt").write_text("".join(f"{code} 1\n" for code in range(CODES)))
    for split, part in (("train", slice(4, None)), ("valid", slice(4))):
        rows = (
            f"{path.relative_to(speech)}\t{len(sound)}\n" for path, sound in zip(paths[part], sounds[part], strict=True)
        )
        (out / f"{split}.tsv").write_text(f"{speech}\n" + "".join(rows))
        codes = (" ".join(map(str, clusters.predict(each))) + "\n" for each in frames[part])
        (out / f"{split}.km").write_text("".join(codes))
