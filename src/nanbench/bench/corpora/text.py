"""The one text normalisation, for transcripts and hypotheses alike."""

import functools
import html
import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise

from nanbench.files import without_colours

_NOISE_MARK = re.compile(r"\{[^{}\s]*\}|\[[^\[\]\s]*\]|<(?!unk>)[^<>\s]*>")
_APOSTROPHES = str.maketrans("’‘ʼ`´", "'''''")
_LOOSE_APOSTROPHE = re.compile(r"(?<!\S)'+|'+(?!\S)")
_TURKIC: dict[int, str] = {ord("I"): "ı"}
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_LONGEST_MEAN_WORD = 5  # letters; between longer runs, spaces mark clauses


def normalise(text: str) -> str:
    """Leaves lower-case words and single spaces.

    Noise marks such as {LG} go, and all punctuation but inner apostrophes.
    """
    text = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), without_colours(text))
    text = _NOISE_MARK.sub(" ", unicodedata.normalize("NFKC", text.translate(_APOSTROPHES)).lower())
    text = text.replace("i\u0307", "i")  # as İ is lowered
    kept = []
    for character in text:
        category = unicodedata.category(character)
        if category[0] in "LMN" or character == "'":
            kept.append(character)
        elif category != "Cf":  # an invisible mark, such as a soft hyphen, does not split a word
            kept.append(" ")
    return " ".join(_LOOSE_APOSTROPHE.sub("", "".join(kept)).split())


def foldings(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """Returns the pair without case, by Unicode's rule, and by its Turkic one too if there is a dotless ı."""
    rules = [{}, _TURKIC] if "ı" in reference + hypothesis else [{}]
    return [(_folded(reference.translate(rule)), _folded(hypothesis.translate(rule))) for rule in rules]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", normalise(text).casefold())


@functools.cache
def _is_of_unspaced_script(character: str) -> bool:
    return character.isalpha() and unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def is_unspaced(texts: Iterable[str]) -> bool:
    """Whether this is mostly Chinese, Japanese, Thai or the like, and has not been cut into words."""
    letters = unspaced = gaps = 0
    for text in texts:
        counts = [] if text.isascii() else [sum(map(_is_of_unspaced_script, word)) for word in text.split()]
        letters += sum(map(str.isalpha, text))
        unspaced += sum(counts)
        gaps += sum(bool(left and right) for left, right in pairwise(counts))
    return unspaced > letters / 2 and gaps < unspaced / _LONGEST_MEAN_WORD
