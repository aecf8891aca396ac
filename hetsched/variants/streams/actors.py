"""An actor, and its C expression as a function on numbers or on vectors."""

import functools
import re
from typing import NamedTuple, NoReturn

from hetsched.errors import UsageError
from hetsched.kernel import ir
from hetsched.kernel.analysis import read_program
from hetsched.kernel.source import load_source
from hetsched.variants.plain_c import MATH_ARITY
from hetsched.variants.plans import RESERVED_NAMES
from hetsched.variants.printing import Printer
from hetsched.variants.vectors import NotVector, Vectors, lane

MAX_CHARACTERS = 4000
MAX_SPAN = 1024
_FUNCTIONS = {
    *MATH_ARITY,
    "min",
    "max",
    "clamp",
    "abs",
    "rsqrt",
    "sign",
    "isnan",
    "isinf",
    "isfinite",
}
_WORDS = re.compile(
    r"u?(int|long)|float|double|INFINITY|NAN|M_[A-Z0-9_]+|(FLT|DBL|INT|LONG)_[A-Z]+"
)
_TOKEN = re.compile(
    r"(?P<number>0[xX]\w+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w*)|x\s*\[\s*(?P<item>\d{1,9})\s*\]"
    r"|(?P<name>[A-Za-z_]\w*)(?P<call>\s*\()?|(?P<bad>/[/*]|\*\*|[<:%]%|[^-+*/%<>=!&|^~?:,()\s])",
    re.ASCII,
)
_WHOLE_ARGUMENT = re.compile(r"(,|\w\() ?-? ?(0|[1-9]\d*)(?= ?[,)])")
"""Such a number is given the stream's type, or `max(x, 0)` would fit several overloads."""
_SUFFIXES = {"float": ".0f", "double": ".0", "int": "", "long": "L"}


class Actor(NamedTuple):
    kind: str
    """`map`, `zip`, `window`, `transpose`, `reduce` or `reduce_rows`."""
    text: str = "x"
    span: int = 1
    """The items that one firing pops or peeks at."""
    identity: float = 0

    @property
    def reduces(self) -> bool:
        return self.kind.startswith("reduce")

    @property
    def pops(self) -> int:
        return self.span if self.kind == "map" else 1


class Expression:
    def __init__(self, actor: Actor, type: str) -> None:
        self._actor, self._type = actor, type
        self._own = ["a", "b"] if actor.reduces else ["x", "y"] if actor.kind == "zip" else ["x"]
        self._items: set[int] = set()
        self.scalars: list[str] = []
        if len(actor.text) > MAX_CHARACTERS:
            self._fail(f"it is over the limit of {MAX_CHARACTERS:,} characters")
        text = " ".join(_TOKEN.sub(self._token, actor.text).split())
        text = _WHOLE_ARGUMENT.sub(rf"\g<0>{_SUFFIXES[type]}", text)
        self.items = sorted(self._items) or [0]
        """Those of its span that it uses."""
        self._operands = self._own if len(self._own) > 1 else [f"x{i}" for i in self.items]
        source = f"{self._head('f', '')} {{ return {text}; }}"
        module = read_program(load_source(source)).module
        if module.errors:
            self._fail(module.errors[0].partition("error: ")[2] or module.errors[0])
        (function,) = module.functions.values()
        (last,) = function.body.body
        assert isinstance(last, ir.Return) and last.value is not None
        if any(isinstance(node, ir.Assign | ir.AddressOf | ir.Deref) for node in last.walk()):
            self._fail("an expression may not assign, or use pointers")
        for node in last.walk():
            if isinstance(node, ir.Unknown):
                self._fail(f"{node.what} is not supported")
        self._value = last.value
        self.operations = sum(
            isinstance(n, ir.Binary | ir.Select) + 8 * isinstance(n, ir.Call) for n in last.walk()
        )

    def _fail(self, why: str) -> NoReturn:
        raise UsageError(
            f"Cannot use {self._actor.kind}({self._actor.text[:80]!r}) on {self._type}: {why}."
        )

    def _token(self, match: re.Match[str]) -> str:
        name, span = match["name"], self._actor.span
        if match["bad"] == "**":
            self._fail("C has no '**'; write pow(x, 2) or x * x")
        if match["bad"]:
            self._fail(
                f"{match['bad']!r} has no place in it; it is one C expression, and an item's "
                "number is a constant"
            )
        if number := match["number"]:
            fraction = re.fullmatch(r"[\d.]*(\.\d*|[eE][-+]?\d+)", number)
            return number + "f" * (self._type == "float" and bool(fraction))
        if match["call"]:
            name = name if name in _FUNCTIONS else name.removesuffix("f")
            if name not in _FUNCTIONS:
                self._fail(f"the call to {match['name']} cannot be translated")
            if name == "abs":  # OpenCL's is for integers, and unsigned
                return "fabs(" if self._type in ("float", "double") else f"({self._type})abs("
            return f"{name}("
        if self._own == ["x"] and (match["item"] or name == "x"):
            if (item := int(match["item"] or 0)) >= span or (span > 1 and not match["item"]):
                self._fail(f"its items are x[0] to x[{span - 1}]")
            self._items.add(item)
            return f"x{item}"
        if (
            match["item"]
            or (name in ("x", "y") and name not in self._own)
            or name in (*RESERVED_NAMES, "out")
        ):
            self._fail(f"it has {' and '.join(self._own)}, and no {match[0]}")
        if name in self._own or _WORDS.fullmatch(name):
            return name
        self.scalars += [name] * (name not in self.scalars)
        return f"s_{name}"

    def _head(self, name: str, width: int | str) -> str:
        params = [f"{self._type}{width} {operand}" for operand in self._operands]
        params += [f"{self._type} s_{scalar}" for scalar in self.scalars]
        return f"{self._type}{width} {name}({', '.join(params)})"

    def call(self, name: str, width: int, operands: list[str]) -> str:
        args = ", ".join([*operands, *(f"s_{scalar}" for scalar in self.scalars)])
        return f"{name}{f'_v{width}' * (width > 1)}({args})"

    def functions(self, name: str, width: int) -> str:
        texts = [f"{self._head(name, '')} {{\nreturn {Printer().text(self._value)};\n}}\n"]
        if width > 1:
            texts.append(
                f"{self._head(f'{name}_v{width}', width)} "
                f"{{\nreturn {self._vector(name, width)};\n}}\n"
            )
        return "".join(f"__attribute__((always_inline)) {text}" for text in texts)

    def _vector(self, name: str, width: int) -> str:
        def leaf(node: ir.Expr) -> str | None:
            own = isinstance(node, ir.Ref) and node.variable.name in self._operands
            return Printer().text(node) if own else None

        try:
            return Vectors(width, leaf, Printer().text).text(self._value)
        except NotVector:
            lanes = (self.call(name, 1, [lane(o, i) for o in self._operands]) for i in range(width))
            return f"({self._type}{width})({', '.join(lanes)})"


@functools.lru_cache(maxsize=256)
def expression_of(actor: Actor, type: str) -> Expression:
    return Expression(actor, type)
