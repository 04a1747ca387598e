"""Sends Objective-C messages to the simulator's objects."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_UTF8 = 4
_RETURNING_POINTERS = (
    "sel_registerName",
    "objc_lookUpClass",
    "objc_msg_lookup",
    "MTLCreateSystemDefaultDevice",
)


class Objects:
    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path.resolve()))
        for name in _RETURNING_POINTERS:
            getattr(self.library, name).restype = c_void_p

    def send(self, receiver: int, selector: bytes, *arguments: Any, result: Any = c_void_p) -> Any:
        message = c_void_p(receiver), c_void_p(self.library.sel_registerName(selector))
        method = ctypes.CFUNCTYPE(result)(self.library.objc_msg_lookup(*message))
        return method(*message, *(c_size_t(a) if isinstance(a, int) else a for a in arguments))

    def send_checked(self, receiver: int, selector: bytes, *arguments: Any) -> int:
        """For a selector whose last argument receives an error."""
        error = c_void_p()
        if made := self.send(receiver, selector, *arguments, byref(error)):
            return made
        raise RuntimeError(self.text(self.send(error.value, b"localizedDescription")))

    def new(self, class_name: bytes, initializer: bytes = b"init", *arguments: Any) -> int:
        allocated = self.send(self.library.objc_lookUpClass(class_name), b"alloc")
        return self.send(allocated, initializer, *arguments)

    def string(self, text: str) -> int:
        return self.new(b"NSString", b"initWithCString:encoding:", text.encode(), _UTF8)

    def text(self, string: int) -> str:
        return self.send(string, b"UTF8String", result=c_char_p).decode()

    @contextmanager
    def pool(self) -> Iterator[None]:
        pool = self.new(b"NSAutoreleasePool")
        try:
            yield
        finally:
            self.send(pool, b"release")
