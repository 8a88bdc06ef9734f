"""Whether a sound file ends before its own header says. Decoders read what is there, and do not complain."""

import re
from typing import BinaryIO

import soundfile

_STREAMED = 0x7FFF0000  # a header that was written to a pipe claims this many bytes or more
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def header_claims_more(file: soundfile.SoundFile) -> bool:
    """By libsndfile's log, for WAV, AIFF, AU, RF64, W64 and VOC."""
    log = file.extra_info
    chunk = r"(?:data|SSND|Data Size|riff)\s*: (\d+) \(should be (\d+)\)"
    sizes = [(int(claimed), int(found)) for claimed, found in re.findall(chunk, log)]
    sizes += [(int(claimed), int(found)) for found, claimed in re.findall(r"count (\d+) .* 'ds64' chunk of (\d+)", log)]
    limit = 2**62 if file.format in ("RF64", "W64") else _STREAMED
    return any(found < claimed < limit for claimed, found in sizes) or "Seems to be a truncated file" in log


def is_cut_short(file: BinaryIO, frames: int | None) -> bool:
    """For SPHERE, Ogg and WebM. `frames` is what libsndfile finds, if it reads the file."""
    size = file.seek(0, 2)
    file.seek(0)
    head = file.read(1024)
    if head.startswith(b"NIST_1A"):
        claimed = re.search(rb"sample_count -i (\d+)", head)
        return bool(claimed and frames is not None and frames < int(claimed[1]))
    if head.startswith(b"OggS"):
        file.seek(max(0, size - _LONGEST_OGG_PAGE))
        return not _has_last_ogg_page(file.read())
    if head.startswith(_MATROSKA) and _SEGMENT in head[:-12]:
        at = head.index(_SEGMENT) + len(_SEGMENT)
        width = 9 - head[at].bit_length()
        unknown = 2 ** (7 * width) - 1  # as a live recording has it
        length = int.from_bytes(head[at : at + width]) & unknown
        return length != unknown and size < at + width + length
    return False


def _has_last_ogg_page(tail: bytes) -> bool:
    """A whole page that is marked as the end of its stream."""
    for page in re.finditer(rb"OggS\0[\x04-\x07].{20}(.)", tail, re.DOTALL):
        lengths = tail[page.end() : page.end() + page[1][0]]
        if page.end() + page[1][0] + sum(lengths) <= len(tail):
            return True
    return False
