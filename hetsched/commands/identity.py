"""What a command's times are filed under, and how large its input is."""

import contextlib
import functools
import hashlib
import math
import os
import re
import shutil
import stat
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hetsched.broker.protocol import named_kernel
from hetsched.core.values import Work
from hetsched.errors import CommandError

_INTERPRETER = re.compile(r"(python|pypy|perl|ruby|node|julia|Rscript|java|[a-z]{0,2}sh)[\d.]*")
_SECRET = re.compile(r"(?i)(token|secret|pass(word|wd|code|phrase)?|key|pin|auth|otp)$")
"""The number after such an option is no size, and must not be stored as one."""
_MARKS = {"opencl": b"opencl", "hip": b"libamdhip64"}
_MAX_NUMBERS = 16
_MAX_HASHED_BYTES = 4 << 20
_FILE_NAME = re.compile(r"[^\s;]*(/[^\s;]*|\w\.[A-Za-z]\w{0,7})")


class Command:
    """Numbers among the arguments may be sizes. Files count by their size, not their name."""

    def __init__(
        self,
        argv: Sequence[str],
        size: float | None = None,
        environment: Mapping[str, str] = os.environ,
        folder: Path | None = None,
        runs_elsewhere: bool = False,
    ) -> None:
        check_words(argv, size)
        self.argv, self._size, self.environment = list(argv), size, environment
        self._folder = folder = folder or Path.cwd()
        try:
            found = find_program(argv[0], environment, folder)
        except CommandError:
            if not runs_elsewhere:
                raise
            found = Path("/", argv[0])
        self.name = Path(argv[0]).name
        self._numbers: list[float] = []
        self._files: dict[int, Path] = {}
        programs = [found]
        words, wants_script = [_digest(found)], bool(_INTERPRETER.fullmatch(self.name))
        for position, word in enumerate(argv[1:], 1):
            flag, _, value = word.rpartition("=")
            if wants_script and _is_file(folder / word):
                self.name, wants_script = Path(word).name, False
                words.append(_digest(folder / word))
                programs.append(folder / word)
            elif (
                (number := _number(value)) is not None
                and len(self._numbers) < _MAX_NUMBERS
                and not _SECRET.search(flag or argv[position - 1])
            ):
                self._numbers.append(number)
                words.append(f"{flag}=#")
            elif argv[position - 1] not in ("-m", "-c") and (
                _FILE_NAME.fullmatch(value) or _is_file(folder / value)
            ):
                self._files[position] = folder / value
                words.append(f"{flag}=file")
            else:
                wants_script &= word not in ("-m", "-c")
                words.append(word)
        self.name = self.name.encode(errors="backslashreplace").decode()[:200]
        self.kernel = named_kernel("\0".join(words))
        typed = _mentions(os.fsencode(" ".join(argv)))
        self.mentions = typed.union(*(_read(path, *_stat(path))[1] for path in programs))
        """The interfaces that its words or its program name, which is a hint for its first run."""
        self._before = {position: _stat(path) for position, path in self._files.items()}

    def work(self, outputs: Collection[int]) -> Work:
        """`outputs` are the positions of the arguments that name files which it writes."""
        inputs = sum(
            size for position, (size, _) in self._before.items() if position not in outputs
        )
        size = (
            self._size
            if self._size is not None
            else inputs or max(map(abs, self._numbers), default=1)
        )
        return Work(self.kernel, self.name, min(float(size), 2.0**62), scalars=tuple(self._numbers))

    def exactly(self, outputs: Collection[int], variables: str) -> str:
        """Equal for runs of the same words, in the same folder, on the same inputs."""
        inputs = [state for at, state in self._before.items() if at not in outputs and any(state)]
        return named_kernel(repr((self.argv, str(self._folder), inputs, variables)))

    def written(self) -> set[int]:
        """The positions of the files that have changed since the command was read."""
        return {at for at, path in self._files.items() if _stat(path) != self._before[at]}


def check_words(argv: Sequence[str], size: float | None) -> None:
    if not argv or any("\0" in word for word in argv):
        raise CommandError("There is no command to run. Give one after --.", 2)
    if size is not None and not 0 <= size < 2**63:
        raise CommandError(f"--size must be a number of at least zero, not {size}.", 2)


def find_program(word: str, environment: Mapping[str, str], folder: Path) -> Path:
    """As a shell in that folder would."""
    search = os.pathsep.join(str(folder / entry) for entry in os.get_exec_path(environment))
    if found := shutil.which(folder / word if "/" in word else word, path=search):
        return Path(found)
    if "/" in word and os.path.exists(folder / word):  # noqa: PTH110 (as in `_is_file`)
        raise CommandError(f"Cannot run {word}: it is not an executable file.", 126)
    raise CommandError(f"Cannot find the program {word[:300]}.", 127)


def _number(word: str) -> float | None:
    with contextlib.suppress(ValueError):
        return value if math.isfinite(value := float(word)) and word.isascii() else None
    return None


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises on a word that is too long)


def _stat(path: Path) -> tuple[int, int]:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return status.st_size, status.st_mtime_ns
    return 0, 0


def _digest(path: Path) -> str:
    """Changes when the program does, so that stale timings are left behind."""
    return _read(path, *_stat(path))[0]


@functools.lru_cache(maxsize=256)
def _read(path: Path, size: int, modified: int) -> tuple[str, frozenset[str]]:
    with contextlib.suppress(OSError):
        if size <= _MAX_HASHED_BYTES:
            return hashlib.sha256(data := path.read_bytes()).hexdigest(), _mentions(data)
    return f"{path.resolve()} {size} {modified}", frozenset()


def _mentions(data: bytes) -> frozenset[str]:
    lower = data.lower()
    return frozenset(name for name, mark in _MARKS.items() if mark in lower)
