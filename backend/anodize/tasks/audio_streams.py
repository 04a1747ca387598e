"""Opens a sound file so that libsndfile decodes all of it.

Left alone, it stops at the first joint of MP3s that were joined, and at a length that it guesses
for an MP3 with no index.
"""

import os
import re
from collections.abc import Generator
from io import FileIO

from soundfile import SoundFile

# What may follow a stream unread: a last frame that was cut off, or a short tag.
SPARE_BYTES = 4096
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MP3_INDEX = re.compile(rb".{13,38}(Xing|Info)", re.DOTALL)
_ID3V1_BYTES = 128
_ID3V2_HEADER_BYTES = 10
_APE_HEADER_BYTES = 32
_BYTES_AT_ONCE = 1 << 16


class _Sequential(SoundFile):
    def seekable(self) -> bool:
        """soundfile would seek after each read, which leaves a gap in an MP3's sound, and fails in
        a FLAC of unknown length."""
        return False


class _Mp3:
    """The rest of a file, from a frame on."""

    def __init__(self, file: FileIO) -> None:
        self._file, self._start = file, file.tell()
        self.readinto = file.readinto
        has_index = _MP3_INDEX.match(file.read(_BYTES_AT_ONCE))
        # With no size to guess a length from, libsndfile counts the frames.
        self._size = file.seek(0, os.SEEK_END) - self._start if has_index else 0
        file.seek(self._start)

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int) -> None:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        self._file.seek(self._start + max(base + offset, 0))


def streams(file: FileIO) -> Generator[SoundFile, None, None]:
    """Read each to its end before the next."""
    is_mp3 = False
    while file.seekable() and _find_mp3_frame(file):
        is_mp3 = True
        with _Sequential(_Mp3(file)) as stream:
            yield stream
        if os.fstat(file.fileno()).st_size - file.tell() <= SPARE_BYTES:
            break
    if not is_mp3:
        if file.seekable():
            file.seek(0)
        # libsndfile closes a descriptor that it cannot read, even if it is told not to.
        with _Sequential(os.dup(file.fileno())) as stream:
            yield stream


def _find_mp3_frame(file: FileIO) -> bool:
    """Goes past tags and padding, and says whether a frame follows them."""
    while True:
        start, head = file.tell(), file.read(_BYTES_AT_ONCE)
        if head.startswith(b"ID3"):
            size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
            skipped = _ID3V2_HEADER_BYTES + size
        elif head.startswith(b"TAG"):
            skipped = _ID3V1_BYTES
        elif head.startswith(b"APETAGEX"):
            skipped = _APE_HEADER_BYTES + int.from_bytes(head[12:16], "little")
        else:
            skipped = len(head) - len(head.lstrip(b"\0"))
        file.seek(start + skipped)
        if not skipped:
            return bool(_MP3_FRAME.match(head))
