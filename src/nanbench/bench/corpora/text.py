"""The one text normalisation, for transcripts and hypotheses alike."""

import html
import re
import unicodedata

from nanbench.files import without_colours

_NOISE_MARK = re.compile(r"\{[^{}\s]*\}|\[[^\[\]\s]*\]|<(?!unk>)[^<>\s]*>")
_APOSTROPHES = str.maketrans("’‘ʼ`´", "'''''")
_LOOSE_APOSTROPHE = re.compile(r"(?<!\S)'+|'+(?!\S)")


def normalise(text: str) -> str:
    """Lower-case words and single spaces. Noise marks such as {LG} go, and all punctuation but inner apostrophes."""
    text = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), without_colours(text))
    text = _NOISE_MARK.sub(" ", unicodedata.normalize("NFKC", text.translate(_APOSTROPHES)).lower())
    kept = []
    for character in text:
        category = unicodedata.category(character)
        if category[0] in "LMN" or character == "'":
            kept.append(character)
        elif category != "Cf":  # an invisible mark, such as a soft hyphen, does not split a word
            kept.append(" ")
    return " ".join(_LOOSE_APOSTROPHE.sub("", "".join(kept)).split())
