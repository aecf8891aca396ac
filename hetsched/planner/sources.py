"""A recipe's source: with its headers in it, and as the analysis reads it."""

import contextlib
import re
import tempfile
from pathlib import Path

from hetsched.broker.records import Gathered
from hetsched.errors import HetschedError
from hetsched.kernel.options import without_headers
from hetsched.kernel.source import Source, load_source
from hetsched.planner.messages import Gather, Recipe, from_bytes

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
            path.write_text(contents, errors="surrogateescape")
        folder = Path(from_bytes(message.folder))
        source = load_source(text, [f"-I{given}", f" {recipe.options}"], folder)
        return Gathered(message.id, True, source.for_driver(), without_headers(recipe.options))
    return Gathered(message.id, False, "", "")


def source_of(recipe: Recipe) -> Source:
    """Equal to what the library reads from the same files, so that both share their timings."""
    text = _CACHE_DEFEATER.sub("", recipe.parts[0]).encode(errors="replace").decode()
    text = text if "__LINE__" in text or "__FILE__" in text else _MARKER.sub("", text)
    return load_source(text, [without_headers(recipe.options)])
