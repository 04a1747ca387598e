"""The generation engine's C API, `anodize/text.h`, as Python objects."""

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_float, c_int32, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anodize import native
from anodize.errors import InputError

if TYPE_CHECKING:
    from anodize.llm.images import Image

# Changes the logits in place, given the text so far.
Adjust = Callable[[list[int], torch.Tensor], None]
# Gives the prompt without that many of its oldest turns, and the place of its checkpoint.
Forget = Callable[[int], tuple[list[int], int]]

_Tokens = POINTER(c_int32)
_Adjust = ctypes.CFUNCTYPE(None, c_void_p, _Tokens, c_size_t, POINTER(c_float))


class Status(IntEnum):
    """Those that are not failures."""

    OK = 0
    END_TOKEN = 1
    TOKEN_LIMIT = 2
    CONTEXT_FULL = 3
    CANCELLED = 4


class Task(IntEnum):
    """AnodizeTask."""

    LANGUAGE = 0
    EMBEDDING = 1
    SPEECH = 2


class _Info(ctypes.Structure):
    _fields_ = (
        ("context", c_int32),
        ("chunk", c_int32),
        ("vocabulary", c_int32),
        ("end_token_count", c_int32),
        ("end_tokens", _Tokens),
        ("samples_on_gpu", c_bool),
        ("max_context", c_int32),
    )


class _Prompt(ctypes.Structure):
    _fields_ = (("tokens", _Tokens), ("count", c_size_t), ("checkpoint", c_size_t))


_Forget = ctypes.CFUNCTYPE(None, c_void_p, c_int32, POINTER(_Prompt))


class _Request(ctypes.Structure):
    _fields_ = (
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("seed", ctypes.c_uint64),
        ("max_tokens", c_int32),
        ("lookup", c_bool),
        ("stop_tokens", _Tokens),
        ("stop_token_count", c_size_t),
        ("banned_tokens", _Tokens),
        ("banned_token_count", c_size_t),
        ("checkpoint", c_size_t),
        ("adjust", _Adjust),
        ("adjust_context", c_void_p),
        ("forget", _Forget),
        ("forget_context", c_void_p),
        ("old_turns", c_int32),
    )


class Size(ctypes.Structure):
    _fields_ = (("width", c_int32), ("height", c_int32))


class _Image(ctypes.Structure):
    _fields_ = (("pixels", c_char_p), ("size", Size))


class ImagePlan(ctypes.Structure):
    """AnodizeImagePlan."""

    _fields_ = (
        *((name, c_int32) for name in ("rows", "columns", "tile_tokens", "whole_tokens")),
        *((name, Size) for name in ("first", "canvas", "whole", "cropped")),
        ("is_whole_from_canvas", c_bool),
    )

    @property
    def grid(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def view_tokens(self) -> list[int]:
        tiles: list[int] = [self.tile_tokens] * (self.rows * self.columns)
        return [*tiles, self.whole_tokens] if self.whole_tokens else tiles


class Counts(ctypes.Structure):
    """AnodizeStatistics."""

    _fields_ = (
        ("prompt_tokens", c_int32),
        ("reused_tokens", c_int32),
        ("reply_tokens", c_int32),
        ("passes", c_int32),
        ("prompt_seconds", c_double),
        ("reply_seconds", c_double),
        ("drafted_tokens", c_int32),
        ("accepted_tokens", c_int32),
        ("forgotten_turns", c_int32),
    )


@functools.cache
def library() -> ctypes.CDLL:
    native.load()
    suffix = "dylib" if sys.platform == "darwin" else "so"
    loaded = ctypes.CDLL(str(native.DIRECTORY / f"libanodize_text.{suffix}"))
    loaded.anodize_text_error.restype = c_char_p
    loaded.anodize_model_info.restype = _Info
    loaded.anodize_default_request.restype = _Request
    loaded.anodize_session_statistics.restype = Counts
    loaded.anodize_embedding_dimensions.restype = c_size_t
    return loaded


def check(code: int, allowed: Collection[Status] = (Status.OK,)) -> Status:
    if code not in allowed:
        raise InputError(library().anodize_text_error().decode(errors="replace"))
    return Status(code)


def array(tokens: Collection[int]) -> tuple["ctypes.Array[c_int32]", c_size_t]:
    # ctypes would wrap an id that is too large into one that is valid.
    ids = (max(-1, min(token, 2**31 - 1)) for token in tokens)
    return (c_int32 * len(tokens))(*ids), c_size_t(len(tokens))


def plan_image(rule: bytes, width: int, height: int) -> ImagePlan:
    plan = ImagePlan()
    check(library().anodize_image_plan(rule, c_size_t(len(rule)), Size(width, height), byref(plan)))
    return plan


class Model:
    def __init__(self, path: Path, context: int | None = None, task: Task = Task.LANGUAGE) -> None:
        if context is not None and not 1 <= context < 2**31:
            raise InputError(f"the context must be from 1 to what the file allows, not {context}")
        self.handle = c_void_p()
        name = os.fsencode(path)
        if task is Task.LANGUAGE:
            check(library().anodize_model_open(name, None, context or 0, byref(self.handle)))
        else:
            check(library().anodize_task_open(task, name, None, byref(self.handle)))
        weakref.finalize(self, library().anodize_model_close, self.handle)
        info = library().anodize_model_info(self.handle)
        self.context: int = info.context
        self.max_context: int = info.max_context
        self.chunk: int = info.chunk
        self.vocabulary: int = info.vocabulary
        self.end_tokens = set(info.end_tokens[: info.end_token_count])

    def bytes_of(self, method: str) -> bytes:
        data, size = c_void_p(), c_size_t()
        check(library().anodize_model_bytes(self.handle, method.encode(), byref(data), byref(size)))
        return ctypes.string_at(data, size.value)


class Session:
    """One conversation's cache. Threads take turns, except to cancel."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._handle = c_void_p()
        check(library().anodize_session_open(model.handle, byref(self._handle)))
        weakref.finalize(self, library().anodize_session_close, self._handle)
        self._lock = threading.Lock()
        self._failures: list[BaseException] = []
        self._has_prompt_to_read = False
        self._images: list[Image] = []

    def show(self, images: list["Image"]) -> None:
        """Those of the prompts to come."""
        if images != self._images:
            shown = (_Image * len(images))(
                *(_Image(x.pixels, Size(x.width, x.height)) for x in images)
            )
            check(self._call("show", shown, c_size_t(len(images))))
            # The engine holds only the addresses of the pixels.
            self._images = images

    def start(
        self,
        prompt: Sequence[int],
        stop_tokens: Collection[int],
        banned_tokens: Collection[int] = (),
        adjust: Adjust | None = None,
        forget: Forget | None = None,
        **numbers: Any,
    ) -> None:
        """`numbers` are the other fields of AnodizeRequest."""
        request = library().anodize_default_request(self._model.handle)
        for name, value in numbers.items():
            setattr(request, name, value)
        request.stop_tokens, request.stop_token_count = array(stop_tokens)
        request.banned_tokens, request.banned_token_count = array(banned_tokens)
        if adjust:
            adjusting = _adjusting(adjust, self._model.vocabulary)
            request.adjust = _Adjust(_guarded(adjusting, self._failures))
        if forget:
            request.forget = _Forget(_guarded(_forgetting(forget), self._failures))
        check(self._call("start", *array(prompt), byref(request)))
        # It owns the functions that the engine calls. A refused one leaves the earlier in use.
        self._request = request
        self._has_prompt_to_read = True

    def next(self, allowed: bytes | None = None) -> tuple[Status, int]:
        token = c_int32()

        def call() -> Status:
            return check(self._call("next", allowed, byref(token)), tuple(Status))

        counts = self.counts()
        may_forget = counts.prompt_tokens + counts.reply_tokens > self._model.context
        is_long, self._has_prompt_to_read = self._has_prompt_to_read or may_forget, False
        # Ctrl-C reaches no other thread, and those may run on when Python no longer starts a pool.
        is_main = threading.current_thread() is threading.main_thread()
        return self._interruptibly(call) if is_long and is_main else call(), token.value

    def _call(self, function: str, *arguments: object) -> int:
        with self._lock:
            code: int = getattr(library(), f"anodize_session_{function}")(self._handle, *arguments)
        if self._failures:
            raise self._failures.pop()
        return code

    def _interruptibly(self, call: Callable[[], Status]) -> Status:
        """Python handles Ctrl-C only while its main thread is outside C."""
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(call)
            try:
                return running.result()
            finally:
                if not running.done():
                    self.cancel()

    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        logits = torch.empty(self._model.vocabulary, dtype=torch.float32, device="cpu")
        address = c_void_p(logits.data_ptr())
        check(self._call("logits", *array(tokens), address))
        return logits

    def cancel(self) -> None:
        library().anodize_session_cancel(self._handle)

    def counts(self) -> Counts:
        return library().anodize_session_statistics(self._handle)

    def save(self, path: str | Path, note: bytes) -> None:
        size = c_size_t(len(note))
        check(self._call("save", os.fsencode(path), note, size))

    def restore(self, path: str | Path) -> bytes:
        note, size, name = c_void_p(), c_size_t(), os.fsencode(path)
        check(self._call("restore", name, byref(note), byref(size)))
        return ctypes.string_at(note, size.value)


def _guarded(callback: Callable[..., None], failures: list[BaseException]) -> Callable[..., None]:
    def guarded(_context: int, *arguments: Any) -> None:
        try:
            callback(*arguments)
        except BaseException as error:
            # It cannot pass through C, and ctypes would only print it.
            failures.append(error)

    return guarded


def _adjusting(adjust: Adjust, vocabulary: int) -> Callable[..., None]:
    def callback(tokens: Any, count: int, logits: Any) -> None:
        adjust(tokens[:count], torch.from_numpy(np.ctypeslib.as_array(logits, (vocabulary,))))

    return callback


def _forgetting(forget: Forget) -> Callable[..., None]:
    # The engine reads the tokens after the callback has returned.
    latest = _Prompt()

    def callback(turns: int, prompt: Any) -> None:
        tokens, latest.checkpoint = forget(turns)
        latest.tokens, latest.count = array(tokens)
        prompt[0] = latest

    return callback
