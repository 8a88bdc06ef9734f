"""Whether a sound file ends before its own header says. Decoders read what is there, and do not complain."""

import re
from typing import BinaryIO

import soundfile

_STREAMED = 0x7FFF0000  # a header that was written to a pipe claims this many bytes or more
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_MP3_KILOBITS = (  # a second, in MPEG 2 and in MPEG 1
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
)


def header_claims_more(file: soundfile.SoundFile) -> bool:
    """Judges by libsndfile's log, for WAV, AIFF, AU, RF64, W64 and VOC."""
    log = file.extra_info
    chunk = r"(?:data|SSND|Data Size|riff)\s*: (\d+) \(should be (\d+)\)"
    sizes = [(int(claimed), int(found)) for claimed, found in re.findall(chunk, log)]
    sizes += [(int(claimed), int(found)) for found, claimed in re.findall(r"count (\d+) .* 'ds64' chunk of (\d+)", log)]
    limit = 2**62 if file.format in ("RF64", "W64") else _STREAMED
    return any(found < claimed < limit for claimed, found in sizes) or "Seems to be a truncated file" in log


def is_cut_short(file: BinaryIO, frames: int | None) -> bool:
    """For SPHERE, Ogg, WebM, MP3 and AAC. `frames` is what libsndfile finds, if it reads the file."""
    size = file.seek(0, 2)
    file.seek(0)
    head = file.read(1024)
    if head.startswith(b"NIST_1A"):
        claimed = re.search(rb"sample_count -i (\d+)", head)
        return bool(claimed and frames is not None and frames < int(claimed[1]))
    if head.startswith(b"OggS"):
        file.seek(max(0, size - _LONGEST_OGG_PAGE))
        return not _has_last_ogg_page(file.read())
    if head.startswith(_MATROSKA):
        return _ends_inside_an_element(file, size)
    return _ends_inside_a_frame(file, head, size)


def _ends_inside_an_element(file: BinaryIO, size: int) -> bool:
    """A live recording gives no length for its segment or its clusters, so those are entered."""
    at = 0
    while at < size:
        file.seek(at)
        header = file.read(12)
        if not header[0]:
            return False
        name = 9 - header[0].bit_length()
        if len(header) <= name:
            return True
        width = 9 - header[name].bit_length()
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(header[name : name + width]) & unknown
        at += name + width + (0 if length == unknown else length)
        if header.startswith(_SEGMENT) and length != unknown:
            break
    return at > size


def _frame_bytes(header: bytes) -> int:
    """Returns the length of an MP3 or ADTS frame. It is zero if this is no frame's header."""
    bits = int.from_bytes(header.ljust(6, b"\0"))
    if bits >> 32 & 0xFFF6 == 0xFFF0:
        return bits >> 5 & 0x1FFF
    version = bits >> 35 & 3
    speed = bits >> 28 & 15
    rate = bits >> 26 & 3
    padding = bits >> 25 & 1
    if bits >> 32 & 0xFFE6 != 0xFFE2 or version == 1 or speed in (0, 15) or rate == 3:
        return 0
    hertz = (44100, 48000, 32000)[rate] >> (2, 0, 1, 0)[version]
    return (144_000 if version == 3 else 72_000) * _MP3_KILOBITS[version == 3][speed - 1] // hertz + padding


def _ends_inside_a_frame(file: BinaryIO, head: bytes, size: int) -> bool:
    at = 0
    frames = 0
    if head.startswith(b"ID3"):
        at = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    while file.seek(at) < size and (length := _frame_bytes(file.read(6))):
        at = at + length
        frames = frames + 1
    return frames > 1 and at > size


def _has_last_ogg_page(tail: bytes) -> bool:
    """Looks for a whole page that is marked as the end of its stream."""
    for page in re.finditer(rb"OggS\0[\x04-\x07].{20}(.)", tail, re.DOTALL):
        lengths = tail[page.end() : page.end() + page[1][0]]
        if page.end() + page[1][0] + sum(lengths) <= len(tail):
            return True
    return False
