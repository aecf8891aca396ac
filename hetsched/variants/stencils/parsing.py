"""Reading stencil formulas. They are parsed here, and never run as Python."""

import math
import re
from typing import NamedTuple, NoReturn

from hetsched.errors import UsageError
from hetsched.variants.plans import RESERVED_NAMES

MAX_CHARACTERS = 50_000
MAX_FORMULAS = 32
MAX_OFFSET = 10_000
_MAX_NESTING = 40
_MAX_PIECES = 50_000
_UNARY = "sqrt rsqrt exp log sin cos tan tanh atan erf floor ceil fabs"
_FUNCTIONS = {name: (name, 1) for name in _UNARY.split()} | {
    "abs": ("fabs", 1),
    "pow": ("pow", 2),
    "hypot": ("hypot", 2),
    **{prefix + name: (f"f{name}", 2) for name in ("min", "max") for prefix in ("", "f")},
}
_TOKEN = re.compile(
    r"(?P<skip>\s+|(?:#|//).*)|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)[fF]?"
    r"|(?P<name>[A-Za-z_][A-Za-z0-9_]*)|(?P<sign>\*\*|[<>=!]=|.)"
)


class Read(NamedTuple):
    array: str
    offsets: tuple[int, ...]


class Named(NamedTuple):
    scalar: str


Piece = str | float | Read | Named


class Formula(NamedTuple):
    target: str
    rank: int
    pieces: tuple[Piece, ...]
    """The right-hand side as C text, with the operands left open."""

    @property
    def reads(self) -> list[Read]:
        return list(dict.fromkeys(p for p in self.pieces if isinstance(p, Read)))


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


def parse(text: str) -> tuple[Formula, ...]:
    """Formulas are separated by semicolons or line breaks."""
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"The formula is over the limit of {MAX_CHARACTERS:,} characters.")
    return _Parser(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).rstrip("\x1a")).formulas()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [
            _Token(kind, match[kind], match.start())
            for match in _TOKEN.finditer(text)
            if (kind := match.lastgroup or "") != "skip"
        ]
        self._tokens.append(_Token("end", "", len(text.rstrip())))
        self._at = self._depth = 0
        self._indices: list[str] = []
        self._is_array: dict[str, bool] = {}

    def formulas(self) -> tuple[Formula, ...]:
        found: list[Formula] = []
        while not found or self._next.kind != "end":
            start = self._next
            found.append(self._formula())
            if found[-1].rank != found[0].rank:
                self._fail(start, f"this has {found[-1].rank} indices, the first {found[0].rank}")
            if len(found) > MAX_FORMULAS:
                self._fail(start, f"it is over the limit of {MAX_FORMULAS} formulas")
            gap = self._text[self._tokens[self._at - 1].at : self._next.at]
            if self._next.text not in (";", "") and not ("\n" in gap and self._next.kind == "name"):
                hint = "; a power is written **" * (self._next.text == "^")
                self._fail(self._next, f"expected an operator or the end of the formula{hint}")
            while self._take(";"):
                pass
        return tuple(found)

    @property
    def _next(self) -> _Token:
        return self._tokens[self._at]

    def _advance(self) -> _Token:
        token = self._next
        self._at += token.kind != "end"
        return token

    def _take(self, *signs: str) -> str:
        return self._advance().text if self._next.text in signs else ""

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            self._fail(self._next, f"expected '{sign}'")

    def _fail(self, token: _Token, why: str) -> NoReturn:
        start = max(self._text.rfind("\n", 0, token.at) + 1, token.at - 70)
        line = self._text[start : token.at + 30].partition("\n")[0]
        shown = "".join(c if c.isprintable() else " " for c in line)
        mark = " " * (token.at - start) + "^" * min(max(len(token.text), 1), 30)
        raise UsageError(f"Cannot read the formula: {why}.\n    {shown}\n    {mark}")

    def _formula(self) -> Formula:
        target = self._advance()
        if target.kind != "name" or not self._take("["):
            self._fail(target, "it must start with the array to write, as in 'u[i,j] = ...'")
        self._declare(target, is_array=True)
        self._indices = []
        while not self._indices or self._another_index():
            index = self._advance()
            if index.kind != "name" or self._next.text in ("+", "-") or index.text in self._indices:
                self._fail(index, "the array that is written takes plain, distinct index names")
            if len(self._indices) == 3:
                self._fail(index, "a stencil has one to three dimensions")
            self._indices.append(index.text)
        self._expect("=")
        return Formula(target.text, len(self._indices), tuple(self._sum()))

    def _another_index(self) -> bool:
        if self._take(","):
            return True
        self._expect("]")
        return bool(self._take("["))

    def _declare(self, name: _Token, is_array: bool) -> None:
        if name.text in (*RESERVED_NAMES, "steps"):
            self._fail(name, f"'{name.text}' is an option of the call, so choose another name")
        if self._is_array.setdefault(name.text, is_array) != is_array:
            self._fail(name, f"'{name.text}' is used both as an array and as a scalar")

    def _sum(self) -> list[Piece]:
        """C gives these operators the same precedence, so they are passed through."""
        result = self._factor()
        while sign := self._take("+", "-", "*", "/"):
            result += [f" {sign} ", *self._factor()]
            if len(result) > _MAX_PIECES:
                self._fail(self._next, f"it is over the limit of {_MAX_PIECES:,} terms")
        return result

    def _factor(self) -> list[Piece]:
        self._depth += 1
        if self._depth > _MAX_NESTING:
            self._fail(self._next, f"it nests deeper than the limit of {_MAX_NESTING}")
        result: list[Piece]
        if sign := self._take("-", "+"):
            result = [f"({sign}", *self._factor(), ")"]
        else:
            result = self._operand()
            if self._take("**"):
                match self._factor():
                    case [float(power)] if power in (2, 3, 4) and len(result) < 1000:
                        result = ["(", *[*result, " * "] * (int(power) - 1), *result, ")"]
                    case exponent:
                        result = ["pow(", *result, ", ", *exponent, ")"]
        self._depth -= 1
        return result

    def _operand(self) -> list[Piece]:
        token = self._advance()
        if token.kind == "number":
            if math.isinf(value := float(token.text)):
                self._fail(token, "the number is too large")
            return [value]
        if token.text == "(":
            inner = self._sum()
            self._expect(")")
            return ["(", *inner, ")"]
        if token.kind != "name":
            self._fail(token, "expected a number, a name or '('")
        if self._take("("):
            return self._call(token)
        if token.text in self._indices:
            self._fail(token, f"the index '{token.text}' can only be used in a subscript")
        self._declare(token, is_array := bool(self._take("[")))
        return [self._read(token) if is_array else Named(token.text)]

    def _call(self, name: _Token) -> list[Piece]:
        result: list[Piece]
        if name.text == "where":
            left, sign = self._sum(), self._take("<", "<=", ">", ">=", "==", "!=")
            if not sign:
                self._fail(self._next, "where() starts with a comparison")
            result, joints = ["(", *left, f" {sign} ", *self._sum()], [" ? ", " : "]
        elif name.text in _FUNCTIONS:
            spelled, arity = _FUNCTIONS[name.text]
            result, joints = [f"{spelled}(", *self._sum()], [", "] * (arity - 1)
        else:
            known = ", ".join(sorted([*_FUNCTIONS, "where"]))
            self._fail(name, f"unknown function '{name.text}'; there are {known}")
        for joint in joints:
            self._expect(",")
            result += [joint, *self._sum()]
        self._expect(")")
        return [*result, ")"]

    def _read(self, name: _Token) -> Read:
        offsets: list[int] = []
        rank = len(self._indices)
        while not offsets or self._another_index():
            if len(offsets) == rank:
                self._fail(name, f"'{name.text}' has more indices than the stencil's {rank}")
            offsets.append(self._offset(self._indices[len(offsets)]))
        if len(offsets) < rank:
            self._fail(name, f"'{name.text}' has fewer indices than the stencil's {rank}")
        return Read(name.text, tuple(offsets))

    def _offset(self, index: str) -> int:
        total, seen, sign = 0, False, self._take("-") or "+"
        rule = f"this subscript must be {index} plus or minus a constant whole number"
        while sign:
            token = self._advance()
            if token.text == index and sign == "+" and not seen:
                seen = True
            elif token.kind == "number" and token.text.isdecimal():
                total += int(sign + token.text.lstrip("0")[:9].zfill(1))
            else:
                self._fail(token, f"{rule}, and '{token.text}' is not a constant offset")
            sign = self._take("+", "-")
        if not seen or self._next.text in ("*", "/", "%"):
            self._fail(token, rule)
        if abs(total) > MAX_OFFSET:
            self._fail(token, f"the offset is over the limit of {MAX_OFFSET:,}")
        return total
