"""A recipe's source: with its headers in it, and as the analysis reads it."""

import contextlib
import re
import tempfile
from pathlib import Path

from hetsched.broker.records import Gathered
from hetsched.errors import HetschedError
from hetsched.kernel.options import split_options, without_headers
from hetsched.kernel.source import Source, gather, load_source
from hetsched.planner.messages import Gather, Recipe, from_bytes
from hetsched.textfile import read_bytes

_CACHE_DEFEATER = re.compile(r"__constant int pyopencl_defeat_cache_\w+ = 0;")
"""PyOpenCL adds this, with a new name each time."""
_MARKER = re.compile(r'^#line \d+ "[^"\n]*"\n', re.MULTILINE)


def gathered(message: Gather) -> Gathered:
    """If it fails, the platform builds the source as it is, and only on one device."""
    recipe = Recipe.of(message.recipe)
    text, *headers = recipe.parts
    with contextlib.suppress(HetschedError, OSError), tempfile.TemporaryDirectory() as given:
        for name, contents in zip(headers[::2], headers[1::2], strict=True):
            if not (path := Path(given, name).resolve()).is_relative_to(Path(given).resolve()):
                return Gathered(message.id, False, "", "")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():  # of two with one name, the first counts
                path.write_bytes(contents.encode(errors="surrogateescape"))
        cwd, words = Path(from_bytes(message.folder)), split_options([f" {recipe.options}"])
        folder, text = Path(given) if headers else cwd, text.removeprefix("\ufeff")
        source = gather(text, "<source>", [f"-I{given}", *words], cwd, folder, [], _as_it_is)
        return Gathered(message.id, True, source.for_driver(), without_headers(recipe.options))
    return Gathered(message.id, False, "", "")


def _as_it_is(path: Path, limit: int) -> str:
    """A compiler takes the bytes in a literal as they are, whatever their encoding."""
    return read_bytes(path, limit).decode("utf-8-sig", "surrogateescape")


def source_of(recipe: Recipe) -> Source:
    """Equal to what the library reads from the same files, so that both share their timings."""
    text = (
        _CACHE_DEFEATER.sub("", recipe.parts[0])
        .encode(errors="surrogateescape")
        .decode(errors="replace")
    )
    text = text if "__LINE__" in text or "__FILE__" in text else _MARKER.sub("", text)
    return load_source(text, [without_headers(recipe.options)])
