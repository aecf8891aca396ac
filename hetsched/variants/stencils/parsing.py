"""The syntax of stencil formulas. They are parsed here, and never run as Python."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from hetsched.errors import UsageError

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
    r"|(?P<name>[A-Za-z_][A-Za-z0-9_]*)|(?P<sign>\*\*|[<>=!+*/-]=|.)"
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class Token(NamedTuple):
    kind: str
    text: str
    at: int


class Subscript(NamedTuple):
    """A name plus a constant. Without a name, the constant alone."""

    token: Token
    name: str
    offset: int


class Element(NamedTuple):
    token: Token
    subscripts: tuple[Subscript, ...]


Part = str | float | Element | Token
"""C text, a number, an array's element, or a bare name."""


class Assignment(NamedTuple):
    target: Element
    parts: tuple[Part, ...]
    updates: bool
    """It was written with `+=` or the like."""


class _Value(NamedTuple):
    parts: list[Part]
    is_test: bool = False

    @property
    def number(self) -> list[Part]:
        return ["(", *self.parts, " ? ", 1.0, " : ", 0.0, ")"] if self.is_test else self.parts

    @property
    def test(self) -> list[Part]:
        return self.parts if self.is_test else ["(", *self.parts, " != ", 0.0, ")"]


class Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise UsageError(f"The formula is over the limit of {MAX_CHARACTERS:,} characters.")
        self._text = text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).rstrip("\x1a")
        self._tokens = [
            Token(kind, match[kind], match.start())
            for match in _TOKEN.finditer(text)
            if (kind := match.lastgroup or "") != "skip"
        ]
        self._tokens.append(Token("end", "", len(text.rstrip())))
        self._at = self._depth = 0

    def assignments(self) -> list[Assignment]:
        """They are separated by semicolons or line breaks."""
        found: list[Assignment] = []
        while not found or self._next.kind != "end":
            start = self._next
            found.append(self._assignment())
            if len(found) > MAX_FORMULAS:
                self.fail(start, f"it is over the limit of {MAX_FORMULAS} formulas")
            gap = self._text[self._tokens[self._at - 1].at : self._next.at]
            if self._next.text not in (";", "") and not ("\n" in gap and self._next.kind == "name"):
                hint = "; a power is written **" * (self._next.text == "^")
                self.fail(self._next, f"expected an operator or the end of the formula{hint}")
            while self._take(";"):
                pass
        return found

    @property
    def _next(self) -> Token:
        return self._tokens[self._at]

    def _advance(self) -> Token:
        token = self._next
        self._at += token.kind != "end"
        return token

    def _take(self, *signs: str) -> str:
        return self._advance().text if self._next.text in signs else ""

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            self.fail(self._next, f"expected '{sign}'")

    def fail(self, token: Token, why: str) -> NoReturn:
        start = max(self._text.rfind("\n", 0, token.at) + 1, token.at - 70)
        line = self._text[start : token.at + 30].partition("\n")[0]
        shown = "".join(c if c.isprintable() else " " for c in line)
        mark = " " * (token.at - start) + "^" * min(max(len(token.text), 1), 30)
        raise UsageError(f"Cannot read the formula: {why}.\n    {shown}\n    {mark}")

    def _assignment(self) -> Assignment:
        name = self._advance()
        if name.kind != "name" or not self._take("["):
            self.fail(name, "it must start with the array to write, as in 'u[i,j] = ...'")
        target = self._element(name)
        if sign := self._take("+=", "-=", "*=", "/="):
            return Assignment(target, (target, f" {sign[0]} (", *self._either().number, ")"), True)
        self._expect("=")
        return Assignment(target, tuple(self._either().number), False)

    def _either(self) -> _Value:
        return self._joined("or", " || ", lambda: self._joined("and", " && ", self._negation))

    def _joined(self, word: str, sign: str, operand: Callable[[], _Value]) -> _Value:
        result = operand()
        while self._take(word):
            result = _Value(["(", *result.test, sign, *operand().test, ")"], True)
        return result

    def _negation(self) -> _Value:
        count = 0
        # Before an operator or a subscript, `not` is the name of a scalar or an array.
        while self._next.text == "not" and (
            (after := self._tokens[self._at + 1]).kind in ("name", "number") or after.text == "("
        ):
            count += bool(self._advance())
        value = self._comparison()
        return _Value(["!" * (count % 2) + "(", *value.test, ")"], True) if count else value

    def _comparison(self) -> _Value:
        """As in Python, `a < b < c` is two tests."""
        left, parts = self._sum(), list[Part]()
        while sign := self._take(*_COMPARISONS):
            right = self._sum()
            parts += [*[" && "] * bool(parts), *left.number, f" {sign} ", *right.number]
            left = right
            self._check_size(parts)
        return _Value(parts, True) if parts else left

    def _sum(self) -> _Value:
        """C gives these operators the same precedence, so they are passed through."""
        first = self._factor()
        parts, term = list(first.number), 0
        if self._next.text not in ("+", "-", "*", "/", "%"):
            return first
        while sign := self._take("+", "-", "*", "/", "%"):
            if sign == "%":
                parts[term:] = ["MOD(", *parts[term:], ", ", *self._factor().number, ")"]
            else:
                term = len(parts) + 1 if sign in "+-" else term
                parts += [f" {sign} ", *self._factor().number]
            self._check_size(parts)
        return _Value(parts)

    def _check_size(self, parts: list[Part]) -> None:
        if len(parts) > _MAX_PIECES:
            self.fail(self._next, f"it is over the limit of {_MAX_PIECES:,} terms")

    def _factor(self) -> _Value:
        self._depth += 1
        if self._depth > _MAX_NESTING:
            self.fail(self._next, f"it nests deeper than the limit of {_MAX_NESTING}")
        if sign := self._take("-", "+"):
            result = _Value([f"({sign}", *self._factor().number, ")"])
        else:
            result = self._operand()
            if self._take("**"):
                base = result.number
                match self._factor().number:
                    case [float(power)] if power in (2, 3, 4) and len(base) < 1000:
                        result = _Value(["(", *[*base, " * "] * (int(power) - 1), *base, ")"])
                    case exponent:
                        result = _Value(["pow(", *base, ", ", *exponent, ")"])
        self._depth -= 1
        return result

    def _operand(self) -> _Value:
        token = self._advance()
        if token.kind == "number":
            if math.isinf(value := float(token.text)):
                self.fail(token, "the number is too large")
            # A whole number that no float can hold stays an integer.
            is_inexact = (
                token.text.isdecimal() and len(token.text) < 40 and int(token.text) != value
            )
            return _Value([int(token.text) if is_inexact else value])
        if token.text == "(":
            inner = self._either()
            self._expect(")")
            return _Value(["(", *inner.parts, ")"], inner.is_test)
        if token.kind != "name":
            self.fail(token, "expected a number, a name or '('")
        if self._take("("):
            return _Value(self._call(token))
        return _Value([self._element(token) if self._take("[") else token])

    def _call(self, name: Token) -> list[Part]:
        result: list[Part]
        if name.text == "where":
            result, joints = ["(", *self._either().test], [" ? ", " : "]
        elif name.text in _FUNCTIONS:
            spelled, arity = _FUNCTIONS[name.text]
            result, joints = [f"{spelled}(", *self._either().number], [", "] * (arity - 1)
        else:
            known = ", ".join(sorted([*_FUNCTIONS, "where"]))
            self.fail(name, f"unknown function '{name.text}'; there are {known}")
        for joint in joints:
            self._expect(",")
            result += [joint, *self._either().number]
        self._expect(")")
        return [*result, ")"]

    def _element(self, name: Token) -> Element:
        subscripts = [self._subscript()]
        while self._another_subscript():
            subscripts.append(self._subscript())
        return Element(name, tuple(subscripts))

    def _another_subscript(self) -> bool:
        if self._take(","):
            return True
        self._expect("]")
        return bool(self._take("["))

    def _subscript(self) -> Subscript:
        first, name, total, sign = self._next, "", 0, self._take("-") or "+"
        rule = "a subscript is an index plus or minus a constant whole number"
        while sign:
            token = self._advance()
            if token.kind == "name" and sign == "+" and not name:
                name = token.text
            elif token.kind == "number" and token.text.isdecimal():
                total += int(sign + token.text.lstrip("0")[:10].zfill(1))
            else:
                self.fail(token, f"{rule}, and '{token.text}' is not a constant offset")
            sign = self._take("+", "-")
        if self._next.text in ("*", "/", "%"):
            self.fail(token, rule)
        if name and abs(total) > MAX_OFFSET:
            self.fail(token, f"the offset is over the limit of {MAX_OFFSET:,}")
        return Subscript(first, name, total)
