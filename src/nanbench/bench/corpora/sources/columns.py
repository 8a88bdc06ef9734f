"""What a table's columns mean, by the names that the field's tools give them."""

import re
from collections.abc import Iterable

from nanbench.bench.corpora.clip import split_by_hash, split_named
from nanbench.errors import InputError

# The first name that a table has wins.
_NAMES = {
    "sound": (
        "audio",
        "sound",
        "audio_filepath",
        "audio_path",
        "audio_file",
        "wav",
        "wav_filename",
        "speech",
        "path",
        "file",
        "file_name",
        "filename",
    ),
    "text": ("text", "transcript", "transcription", "sentence", "normalized_text", "wrd", "words"),
    "id": ("id", "utt_id", "utterance_id", "key"),
    "split": ("split",),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "video": ("video", "video_path", "video_filepath"),
    "start": ("start", "offset"),
    "end": ("end",),
    "duration": ("duration",),
}
EXPECTED = 'a sound column, such as "audio" or "path", and a text column, such as "text" or "sentence"'


def meanings(columns: Iterable[str]) -> dict[str, str]:
    """From a meaning to the column that has it. Empty without both a sound and a text."""
    plain = {re.sub(r"[\s-]+", "_", column.strip().lower()): column for column in columns}
    found = {meaning: plain[name] for meaning, names in _NAMES.items() for name in reversed(names) if name in plain}
    return found if "sound" in found and "text" in found else {}


def row_split(stated: str | None, of_file: str | None, name: str, where: str) -> str:
    """By the row's own word, else by its file's name, else by a hash of its id."""
    if stated and not split_named(stated):
        raise InputError(f'{where}: the split "{stated}" is none of train, validation (or dev) and test.')
    return split_named(stated or "") or of_file or split_by_hash(name)
