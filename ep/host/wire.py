"""Messages to and from the library: 64-bit words and length-prefixed bytes (native/wire.h)."""

from __future__ import annotations

import struct

from ...ops.planning.dynamic import Dynamic, sample

_WORD = struct.Struct("<q")

Item = int | str | bytes | list["Item"] | tuple["Item", ...]


def encode(item: Item, patches: list[tuple[int, Dynamic]] | None = None) -> bytes:
    """A list is written with its length, and a tuple as its items alone.

    `patches` is given each dynamic size, after its offset in the message.
    """
    message = bytearray()

    def write(part: Item) -> None:
        if isinstance(part, list | tuple):
            for each in (len(part), *part) if isinstance(part, list) else part:
                write(each)
        elif isinstance(part, str | bytes):
            data = part.encode() if isinstance(part, str) else part
            message.extend(_WORD.pack(len(data)) + data)
        else:
            if patches is not None and isinstance(part, Dynamic):
                patches.append((len(message), part))
            message.extend(_WORD.pack(sample(part)))

    write(item)
    return bytes(message)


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

    def blobs(self) -> list[bytes]:
        return [self.blob() for _ in range(self.word())]

    def text(self) -> str:
        return self.blob().decode(errors="replace")

    def words(self) -> list[int]:
        return [word for (word,) in _WORD.iter_unpack(self.blob())]

    def _take(self, count: int) -> bytes:
        self._position += count
        return self._message[self._position - count : self._position]
