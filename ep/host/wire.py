"""Messages to and from the library: 64-bit words and length-prefixed bytes (native/wire.h)."""

from __future__ import annotations

import struct

_WORD = struct.Struct("<q")

Item = int | str | bytes | list["Item"] | tuple["Item", ...]


def encode(item: Item) -> bytes:
    """A list is written with its length, and a tuple as its items alone."""
    if isinstance(item, int):
        return _WORD.pack(item)
    if isinstance(item, str | bytes):
        data = item.encode() if isinstance(item, str) else item
        return _WORD.pack(len(data)) + data
    return (encode(len(item)) if isinstance(item, list) else b"") + b"".join(map(encode, item))


class Reader:
    def __init__(self, message: bytes) -> None:
        self._message = message
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._message)

    def word(self) -> int:
        return _WORD.unpack(self._take(_WORD.size))[0]

    def blob(self) -> bytes:
        return self._take(self.word())

    def text(self) -> str:
        return self.blob().decode(errors="replace")

    def words(self) -> list[int]:
        return [word for (word,) in _WORD.iter_unpack(self.blob())]

    def _take(self, count: int) -> bytes:
        self._position += count
        return self._message[self._position - count : self._position]
