"""A file of references or hypotheses: Kaldi text, sclite's trn, or a table with a header."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from nanbench.bench.corpora.tables import Table
from nanbench.errors import InputError
from nanbench.files import read_keyed, split_lines

_IDS = (r"((utt|utterance|file)_?)?id|utt|key", r"(audio|wav)(_?(file)?_?(path|name)?)|path|file_?(name)?|name")
_REFERENCES = r"ref(erence)?s?(_text)?|ground_truth|truth|target|label"
_HYPOTHESES = r"hyp(othesis|otheses)?(_text)?|pred(icted|ictions?)?(_text)?|output"
_TEXTS = r"(normalized_)?text|transcript(ion)?|sentence|wrd|words"
_EXPECTED = 'an id column, such as "id", and a text column, such as "text"'


def _meanings(texts: tuple[str, ...], columns: Iterable[str]) -> dict[str, str]:
    names = {re.sub(r"[\s-]+", "_", column.strip().lower()): column for column in columns}
    wanted = {"id": _IDS, "text": texts}
    return {
        meaning: names[name]
        for meaning, patterns in wanted.items()
        for pattern in reversed(patterns)
        for name in reversed(names)
        if re.fullmatch(pattern, name)
    }


def read_transcripts(path: Path, *, heard: bool) -> dict[str, str | None]:
    """Returns them by id, with None for a missing value.

    Of a table with both kinds of text, `heard` chooses the hypotheses.
    """
    texts = (_HYPOTHESES, _TEXTS, _REFERENCES) if heard else (_REFERENCES, _TEXTS, _HYPOTHESES)
    lines = split_lines(path)
    meanings = partial(_meanings, texts)
    table = Table(path, lines, meanings, ("id", "text"), _EXPECTED, lambda spec: len(spec.split()) == 1)
    filled = list(filter(None, map(str.strip, lines)))
    if table.is_json or table.header():
        return _by_id((where, row["id"], row["text"]) for where, _, row in table.rows())
    trn = [match for line in filled if (match := re.fullmatch(r"(.*)\(([^\s()]*\d[^\s()]*)\)", line))]
    if trn and len(trn) == len(filled):
        return _by_id((str(path), match[2], match[1]) for match in trn)
    if _is_table_without_header(filled):
        raise InputError(f"{path}: looks like a table without a header. Give it one, with {_EXPECTED}.")
    keyed: dict[str, str | None] = {**read_keyed(path)}
    if filled and len(header := filled[0].split()) == 2 and len(meanings(header)) == 2:
        del keyed[header[0]]
    return keyed


def _by_id(rows: Iterable[tuple[str, str | None, str | None]]) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for where, name, text in rows:
        if not name:
            raise InputError(f"{where}: has no id.")
        if (found.setdefault(name, text) or "").split() != (text or "").split():
            raise InputError(f'{where}: "{name}" appears twice, with different values.')
    return found


def _is_table_without_header(lines: list[str]) -> bool:
    """Read as Kaldi text, it would lose its first word to the id, or gain another column as words."""
    ids = [match[1] for line in lines if (match := re.match(r"([^\s,;|]+)[,;|]", line))]
    tabs = {line.count("\t") for line in lines}
    has_third_column = len(tabs) == 1 and min(tabs) > 1 and any(" " in line for line in lines)
    return has_third_column or len(set(ids)) > len(lines) / 2
