"""A kernel launch described on the command line."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from hetsched.errors import UsageError

MAX_CHOICES = 256

SourceArgument = Annotated[Path, typer.Argument(help="An OpenCL C file.")]
AnySourceArgument = Annotated[Path, typer.Argument(help="An OpenCL C, CUDA or HIP file.")]
KernelOption = Annotated[str | None, typer.Option(help="May be left out if there is only one.")]
GlobalOption = Annotated[
    str, typer.Option("--global", metavar="SIZES", help="As in 1024,1024 or 1024x1024.")
]
ArgOption = Annotated[
    list[str] | None,
    typer.Option(
        "--arg", metavar="NAME=VALUE", help="A number, numbers with commas, or a .npy file."
    ),
]
DefineOption = Annotated[
    list[str] | None,
    typer.Option(
        "-D", metavar="NAME=VALUE", help="A macro. Several values, as in T=8,16, are choices."
    ),
]
IncludeOption = Annotated[list[Path] | None, typer.Option("-I", help="A folder of headers.")]
BuildOption = Annotated[str, typer.Option("--options", help="Other build options.")]


def parse_sizes(text: str, macros: dict[str, str]) -> tuple[int, ...]:
    """A size may be a formula of macros, such as `1024/W`. One that is not whole is rounded up."""
    from hetsched.variants import formulas

    inner = text[1:-1] if re.fullmatch(r"\([^()]*\)", text) else text
    parts = re.split(r",|(?<=\d)(?:[xX]| +)(?=\d)", inner.strip(" ,"))
    try:
        return tuple(math.ceil(formulas.evaluate(part, formulas.numbers(macros))) for part in parts)
    except (UsageError, OverflowError):
        raise UsageError(
            f"Cannot read the sizes {text!r}. Write up to three, as in 16,16 or 16x16, or 1024/W "
            "for a macro W."
        ) from None


def parse_arguments(given: Sequence[str]) -> dict[str, Any]:
    args = {}
    for item in given:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals or name in args:
            raise UsageError(f"Cannot use --arg {item!r}. Write NAME=VALUE, once for each name.")
        if text.lower().endswith(".npy"):
            args[name] = _load(text)
        else:
            numbers = [_number(name, part.strip()) for part in text.split(",")]
            args[name] = numbers[0] if len(numbers) == 1 else numbers
    return args


def _number(name: str, text: str) -> int | float:
    for parse in (int, lambda t: int(t, 0), float, lambda t: float(t.removesuffix("f"))):
        try:
            value: int | float = parse(text)
        except ValueError:
            continue
        return (
            int(value)
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
            else value
        )
    raise UsageError(f"--arg {name}: {text!r} is not a number or a .npy file.")


def _load(path: str) -> Any:
    import numpy as np

    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read {path} as a NumPy array: {error}") from None


def macro_values(given: Sequence[str]) -> dict[str, list[str]]:
    """A repeated name, or commas between plain words, give several values."""
    values: dict[str, list[str]] = {}
    for item in given:
        name, equals, text = item.partition("=")
        several = re.fullmatch(r"[\w.+-]+(,[\w.+-]+)+", text)
        new = text.split(",") if several else [text if equals else "1"]
        values[name] = list(dict.fromkeys([*values.get(name, []), *new]))
    return values


def combinations(values: dict[str, list[str]], others: int = 1) -> list[dict[str, str]]:
    if (count := others * math.prod(map(len, values.values()))) > MAX_CHOICES:
        raise UsageError(
            f"{count:,} choices are over the limit of {MAX_CHOICES}. Give fewer values."
        )
    return [
        dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())
    ]


def build_options(macros: dict[str, str], folders: Sequence[Path], others: str) -> list[str]:
    import shlex

    defined = [shlex.quote(f"-D{name}={value}") for name, value in macros.items()]
    return [*defined, *(f"-I{folder}" for folder in folders), others]
