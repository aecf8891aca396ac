"""Macro expansion with pcpp. libclang's tokens and ranges are unusable inside macros."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pcpp import Action, OutputDirective, Preprocessor

from hetsched.errors import BuildError
from hetsched.kernel.options import definitions
from hetsched.kernel.source import Source

MAX_EXPANDED_TOKENS = 600_000
"""Tokens that pass through macro expansion, counting each level of nesting."""

_EVERYWHERE = {
    **{f"CL_VERSION_{v[0]}_{v[1]}": v for v in ("100", "110", "120", "200", "300")},
    "__ENDIAN_LITTLE__": "1",
}
USUAL_DEVICE = {
    "__OPENCL_VERSION__": "300",
    "__OPENCL_C_VERSION__": "120",
    "__IMAGE_SUPPORT__": "1",
    "cl_khr_fp64": "1",
    "cl_khr_byte_addressable_store": "1",
    "cl_khr_global_int32_base_atomics": "1",
    "cl_khr_local_int32_base_atomics": "1",
}
_BUILT_IN = re.compile(
    r"M_(PI|E|LN|LOG|SQRT|[12]_)\w*|(FLT|DBL|CLK)_\w+|[SU]?(CHAR|SHRT|INT|LONG)_(MIN|MAX|BIT)"
    r"|MAXFLOAT|HUGE_VALF?|INFINITY|NAN|NULL"
)
"""libclang expands these in code. pcpp knows only that they exist."""
_KEPT_PRAGMA = re.compile(r"pack|OPENCL|STDC|clang fp|float_control")
"""These change what the code after them means, so they stay in the text."""
_HINT = re.compile(
    r"((no_?)?unroll(_and_jam)?|(no)?vector|ivdep|simd|loop\w*|(clang|GCC) (diagnostic|loop|unroll"
    r"|ivdep|system_header)|nv_\w+|hd_warning_disable|diag_\w+|message|warning|mark|once|comment"
    r"|(end)?(region|scop)|omp|acc|promote_to_registers)\b|$"
)
"""These change no result of a sequential reading."""
_DEVICE_MACRO = re.compile(r"cl_[a-z]+_\w+|__(?!CUDA|HIP|LINE|FILE)\w+|POCL_\w+|FP_FAST_\w+")


@dataclass(frozen=True, slots=True)
class Expanded:
    text: str
    """Line for line with the source."""
    device_macros: frozenset[str]
    """Macros that conditions asked about, and that only some devices define."""
    errors: tuple[str, ...]
    guessed: bool = False
    """Some condition needed a value that only a compiler has, so a branch may be wrong."""
    unread: str = ""
    """Where the first directive stands whose effect is not known, and what it is."""


def expand(source: Source, device: Mapping[str, str] = USUAL_DEVICE) -> Expanded:
    """Preprocess as a device that defines the macros in `device` would."""
    expander = _Expander(source)
    macros = {}
    for word in source.options:
        if word.startswith("-cl-std=CL"):
            macros["__OPENCL_C_VERSION__"] = word[10:].replace(".", "") + "0"
    if "-cl-fast-relaxed-math" in source.options:
        macros["__FAST_RELAXED_MATH__"] = "1"
    macros |= definitions(source.options)
    for name, value in {**_EVERYWHERE, **device, **macros}.items():
        expander.define(f"{name} {value}")
    try:
        expander.parse("\n".join(source.lines) + "\n", "<source>")
        text = expander.render()
    except RecursionError:
        raise BuildError("Macros nest too deeply, or an include includes itself.") from None
    except (IndexError, AttributeError, AssertionError, KeyError):
        return Expanded("", frozenset(), ("a preprocessor directive is malformed",))
    asked = expander.asked - expander.defined - macros.keys() - _EVERYWHERE.keys()
    varying = frozenset(filter(_DEVICE_MACRO.fullmatch, asked))
    return Expanded(text, varying, tuple(expander.errors), expander.guessed, expander.unread)


@functools.lru_cache(maxsize=1)
def _tokens_by_line(text: str) -> list[list[Any]]:
    """Kept, since one text is often expanded under many settings of its macros."""
    return list(Preprocessor().group_lines(text, ""))


class _Expander(Preprocessor):  # type: ignore[misc]
    def __init__(self, source: Source) -> None:
        self._work = 0
        super().__init__()
        self.errors: list[str] = []
        self.guessed, self.unread = False, ""
        self.asked: set[str] = set()
        self.defined: set[str] = {"__cplusplus"}
        self._source = source

    def render(self) -> str:
        parts: list[str] = []
        line = 1
        while token := self.token():
            if token.type in self.t_LINECONT:
                continue
            if token.type in self.t_WS:
                parts.append(" ")
                continue
            if self.include_depth == 1 and token.lineno > line:
                parts.append("\n" * (token.lineno - line))
                line = token.lineno
            # Two tokens that met through a macro must not read as one, as in `-NEGATIVE`.
            if getattr(token, "expanded_from", None) and parts and parts[-1][-1:] in ("+", "-"):
                glued = len(parts) > 1 and re.search(r"[\d.][eEpP][+-]$", "".join(parts[-4:]))
                if not glued and token.value[:1] in ("+", "-"):
                    parts.append(" ")
            parts.append(str(token.value))
        return "".join(parts) + "\n"

    def group_lines(self, input: str, abssource: str) -> Iterator[list[Any]]:
        for line in _tokens_by_line(input):
            tokens = [object.__new__(type(token)) for token in line]
            for token, original in zip(tokens, line, strict=True):
                token.__dict__ = vars(original).copy()  # pcpp changes them
                token.source = abssource
            yield tokens

    def expand_macros(self, tokens: list[Any], expanding_from: Any = ()) -> Any:
        if expanding_from:
            self._work += len(tokens) + 8
        if self._work > MAX_EXPANDED_TOKENS:
            raise BuildError(
                f"Macros expand to more than the limit of {MAX_EXPANDED_TOKENS:,} tokens. "
                "Use loops or functions in place of the largest ones."
            )
        return super().expand_macros(tokens, list(expanding_from))

    def on_file_open(self, is_system_include: bool, includepath: str) -> None:
        raise FileNotFoundError  # whatever exists has been gathered, within the limits

    def on_error(self, file: str, line: int, msg: str) -> None:
        self.errors.append(f"{self._source.where(line)}: error: {msg}")

    def on_directive_handle(self, directive: Any, toks: list[Any], *rest: Any) -> bool:
        self.lastdirective = directive
        names = [token.value for token in toks if token.type == self.t_ID]
        if directive.value in ("if", "elif", "ifdef", "ifndef"):
            for name in names:
                if name not in self.asked and name in self.macros:
                    names += [t.value for t in self.macros[name].value if t.type == self.t_ID]
                self.asked.add(name)
        elif directive.value == "define":
            self.defined.update(names[:1])
        return True

    def on_directive_unknown(self, directive: Any, toks: list[Any], *rest: Any) -> None:
        if directive.value == "error":
            self.on_error("", directive.lineno, "".join(token.value for token in toks))
        words = " ".join("".join(token.value for token in toks).split())
        is_pragma = directive.value == "pragma"
        unrolls = self._source.cuda and re.fullmatch(r"unroll( \d+)?", words)
        if is_pragma and (_KEPT_PRAGMA.match(words) or unrolls):
            raise OutputDirective(Action.IgnoreAndPassThrough)
        is_known = directive.value in ("error", "warning", "line") or directive.value.isdecimal()
        if not (_HINT.match(words) if is_pragma else is_known):
            where = self._source.where(directive.lineno)
            self.unread = self.unread or f"#{directive.value} {words[:40]} at {where}"
        raise OutputDirective(Action.IgnoreAndRemove)

    def on_unknown_macro_in_defined_expr(self, tok: Any) -> bool:
        return bool(_BUILT_IN.fullmatch(tok.value))

    def on_unknown_macro_in_expr(self, ident: str) -> int:
        self.guessed |= bool(_BUILT_IN.fullmatch(ident))
        return 0

    def on_unknown_macro_function_in_expr(self, ident: str) -> Any:
        self.guessed = True
        return lambda *args: 0
