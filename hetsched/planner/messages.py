"""What the platform tells its planner. Its texts have a character for each byte."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec


class Message(msgspec.Struct, tag_field="type", tag=str.lower):
    pass


class Gather(Message):
    """A source's headers are to be put into it. The program waits for this."""

    id: int
    recipe: str
    folder: str


class Program(Message):
    id: int
    digest: str
    recipe: str
    opened: int
    """The devices that the program has been granted, as bits."""
    build_ns: int


class Shape(msgspec.Struct):
    """A launch, but for the contents of its buffers."""

    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    offset: tuple[int, ...]
    values: tuple[int, ...]
    """For each argument: the bits of a scalar, or the size of memory."""
    required_size: tuple[int, ...]
    largest_group: int


class Launch(Shape, tag_field="type", tag="launch"):
    """A plan is wanted."""

    program: int
    opened: int
    capture: str


read = msgspec.json.Decoder(Gather | Program | Launch).decode


class Recipe(NamedTuple):
    """How a program is built: see native/platform/programs/programs.h."""

    step: str
    options: str
    parts: "tuple[str, ...]"
    """Its source, and then each header's name and text."""
    inputs: "tuple[Recipe, ...]" = ()

    @staticmethod
    def of(text: str) -> "Recipe":
        return _recipe(iter(from_bytes(text).split("\0")))

    def __bytes__(self) -> bytes:
        words = self.step, self.options, str(len(self.parts)), *self.parts, ""
        return "\0".join(words).encode(errors="surrogateescape")

    def leaves(self) -> "list[Recipe]":
        return [leaf for input in self.inputs for leaf in input.leaves()] or [self]


def from_bytes(text: str) -> str:
    """Bytes that are not UTF-8 survive the way back."""
    return text.encode("latin-1").decode(errors="surrogateescape")


def _recipe(words: Iterator[str]) -> Recipe:
    step, options, count = next(words), next(words), range(int(next(words)))
    if step == "link":
        return Recipe(step, options, (), tuple(_recipe(words) for _ in count))
    return Recipe(step, options, tuple(next(words) for _ in count))
