"""Reads a recording as the one channel, at the one rate, that a model hears."""

import logging
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import soundfile
import soxr

from anodize.errors import InputError
from anodize.tasks.audio_streams import SPARE_BYTES, streams

logger = logging.getLogger("anodize")

_LONGEST_HOURS = 4
_FRAMES_AT_ONCE = 1 << 18
# libsndfile reads a WAV or an AIFF that was cut short, and tells of it only in its log.
_WRONG_LENGTH = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes to a pipe cannot go back to the header, and leaves about 2**31 or 2**32.
_UNKNOWN_LENGTH = 2**31 - 2**25
_UNKNOWN_FRAMES = 2**63 - 1


def read(path: Path, rate: int) -> np.ndarray:
    pieces: list[np.ndarray] = []
    try:
        with path.open("rb", buffering=0) as file, closing(streams(file)) as found:
            size = path.stat().st_size
            if path.is_file() and size == 0:
                raise InputError(f"{path} is empty")
            for stream in found:
                pieces += _samples(stream, path, rate, sum(map(len, pieces)) / rate)
            # The other formats may keep anything after their sound.
            if stream.format in ("MP3", "OGG") and size and size - file.tell() > SPARE_BYTES:
                seconds = sum(map(len, pieces)) / rate
                logger.warning("Only the first %.1f seconds of %s can be decoded", seconds, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is damaged, or is not WAV, FLAC, MP3 or Ogg audio") from error
    if not any(map(len, pieces)):
        raise InputError(f"{path} holds no samples, or its writing was never finished")
    return np.concatenate(pieces)


def _samples(
    stream: soundfile.SoundFile, path: Path, rate: int, seconds_before: float
) -> Iterator[np.ndarray]:
    lengths = _WRONG_LENGTH.search(stream.extra_info)
    if lengths and int(lengths[2]) < int(lengths[1]) < _UNKNOWN_LENGTH:
        raise InputError(f"{path} is damaged: its end is missing")
    resampler = soxr.ResampleStream(stream.samplerate, rate, 1, dtype="float32")
    frames = 0
    while True:
        known = frames if stream.frames == _UNKNOWN_FRAMES else stream.frames
        if seconds_before + known / stream.samplerate > _LONGEST_HOURS * 3600:
            raise InputError(f"{path} is longer than {_LONGEST_HOURS} hours; cut it into parts")
        count = min(_FRAMES_AT_ONCE, stream.frames - frames)
        block = stream.read(count, dtype="float32", always_2d=True)
        frames += len(block)
        yield resampler.resample_chunk(block.mean(1), last=len(block) == 0)
        if len(block) == 0:
            break
    # No error, since programs that cut an MP3 on purpose leave its old length in it.
    if 0 < frames < 0.98 * known:
        seconds = (frames / stream.samplerate, known / stream.samplerate)
        logger.warning("%s may be cut short: it ends after %.1f of %.1f seconds", path, *seconds)
