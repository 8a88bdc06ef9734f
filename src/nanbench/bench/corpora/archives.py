"""Where the open corpora are served, and their checksums."""

from dataclasses import dataclass

from nanbench.bench.corpora.catalogue import CORPORA
from nanbench.errors import InputError, require_known


@dataclass(frozen=True)
class Archive:
    """This is one file to download, with the checksum that it must have."""

    site: str
    name: str
    checksum: str | None  # SHA-256 or MD5, in hex


# The sums that torchaudio's LibriSpeech data set carries.
_LIBRISPEECH = {
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
}
_MINI_LIBRISPEECH = {
    "train-clean-5": "5df7d4e78065366204ca6845bb08f490",
    "dev-clean-2": "6d7ab67ac6a1d2c993d050e16d61080d",
}
_GRID = {"s1": "cbd6556668f061b5c3681bc722659b39"}  # the others are checked by the zip's own CRCs alone

ARCHIVES = {
    "librispeech": {
        part: Archive(f"https://www.openslr.org/resources/{number}", f"{part}.tar.gz", checksum)
        for number, parts in ((12, _LIBRISPEECH), (31, _MINI_LIBRISPEECH))
        for part, checksum in parts.items()
    },
    "grid": {
        part: Archive("https://zenodo.org/records/3625687/files", f"{part}.zip", _GRID.get(part))
        for part in (f"s{speaker}" for speaker in range(1, 35) if speaker != 21)
    },
}


def find_archive(corpus: str, part: str) -> Archive:
    if corpus == "lrs":
        raise InputError(CORPORA[corpus].how_to_get)
    if (corpus, part) == ("grid", "s21"):
        raise InputError("GRID has no video of speaker 21, so there is no s21 to download.")
    require_known("corpus to download", corpus, ARCHIVES)
    require_known(f"part of {corpus}", part, ARCHIVES[corpus])
    return ARCHIVES[corpus][part]
