"""An embedded corpus that every recipe learns within a minute: one voice, and a few of six words in any order."""

from itertools import permutations

from nanbench.bench.corpora.clip import Clip, Listing, split_by_hash
from nanbench.bench.corpora.sources.synthetic import Spoken

WORDS = ("map", "see", "who", "far", "low", "chin")  # unlike on the lips too


def list_clips() -> Listing:
    texts = [" ".join(words) for count in (2, 3) for words in permutations(WORDS, count)] * 2
    # Splitting by the text keeps every test sentence out of training.
    clips = [
        Clip(f"easy-{seed:04}", text, split_by_hash(text), Spoken(seed, text, "en-us"), "en-us")
        for seed, text in enumerate(texts)
    ]
    return Listing(clips=clips, synthetic=True)
