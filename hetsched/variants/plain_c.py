"""Plain C through the OpenCL front end: its keywords, its integer types and its math.h."""

import re

from hetsched.kernel import ir
from hetsched.variants.printing import Printer

_ONE = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc tgamma lgamma fabs floor ceil round trunc rint logb"
)
_TWO = "pow fmin fmax fmod atan2 hypot copysign fdim remainder nextafter"
MATH_ARITY = dict.fromkeys(_ONE.split(), 1) | dict.fromkeys(_TWO.split(), 2) | {"fma": 3}
_ADAPTED = {
    "nearbyint": ("{0}", "{0}", "rint({})"),
    **dict.fromkeys(("ldexp", "scalbn"), ("{0}", "{0}, int", "ldexp({})")),
    **{
        f"{long}{name}": ("long", "{0}", f"((long){name}({{}}))")
        for long in ("l", "ll")
        for name in ("round", "rint")
    },
    "ilogb": ("int", "{0}", "ilogb({})"),
}
"""Those that OpenCL spells or types otherwise: the result, the parameters and the call."""
_CLASSES = ("isnan", "isinf", "isfinite", "isnormal", "signbit")
"""Macros in C, which take either type."""
_MAGNITUDES = {"abs": "int", "labs": "long", "llabs": "long"}
_PREFIX = "c__"
_MATH = re.compile(
    rf"\b((?:{'|'.join([*MATH_ARITY, *_ADAPTED])})f?|"
    rf"{'|'.join([*_CLASSES, *_MAGNITUDES])})(?=\s*\()"
)
_OPENCL_WORDS = re.compile(
    r"\b(kernel|global|local|constant|private|generic|pipe|half|vec_step"
    r"|read_only|write_only|read_write|image[123]d\w*_t|(?:sampler|event|queue|ndrange)_t"
    r"|(?:u?(?:char|short|int|long)|float|double|half|bool)(?:2|3|4|8|16))\b"
)
_SHORT_TYPES = "uchar|ushort|uint|ulong"
"""OpenCL's types that C's headers may define too, so that they are names only where declared."""
_DECLARED = re.compile(rf"\b(?:char|short|int|long|float|double|\w+_t)[\s*]+({_SHORT_TYPES})\b")
_DROPPED = re.compile(r"\b(register|_*inline_*|_*restrict_*)\b|(?<=long)[ \t]+long\b")
_LONG_LONG = re.compile(r"\b((?:0[xX][\da-fA-F]+|\d+)[uU]?[lL])[lL]")
"""A constant's suffix. OpenCL's `long long` would have 128 bits."""
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
MACROS = {
    "__STDC__": "1",
    "__STDC_HOSTED__": "1",
    "__STDC_VERSION__": "199901L",
    "__LP64__": "1",
    **{
        name: text
        for names, top, long in (
            ("INT INT32", 2**31 - 1, ""),
            ("LONG LLONG INT64 INTPTR", 2**63 - 1, "L"),
        )
        for kind in names.split()
        for name, text in (
            (f"{kind}_MAX", f"{top}{long}"),
            (f"{kind}_MIN", f"(-{top}{long} - 1)"),
            (f"U{kind}_MAX", f"{2 * top + 1}U{long}"),
        )
    },
    "SIZE_MAX": f"{2**64 - 1}UL",
}
"""What a C99 compiler and its headers define, for `#if`."""

DECLARATIONS = " ".join(
    [
        *(f"typedef {u}{t} {u}int{bits}_t;" for bits, t in _INTEGERS.items() for u in ("", "u")),
        *(
            f"{type} {_PREFIX}{name}{suffix}({', '.join([type] * arity)});"
            for name, arity in MATH_ARITY.items()
            for type, suffix in (("double", ""), ("float", "f"))
        ),
        *(
            f"{result} {_PREFIX}{name}{suffix}({params});".format(type)
            for name, (result, params, _) in _ADAPTED.items()
            for type, suffix in (("double", ""), ("float", "f"))
        ),
        *(
            f"__attribute__((overloadable)) int {_PREFIX}{name}({type});"
            for name in _CLASSES
            for type in ("double", "float")
        ),
        *(f"{type} {_PREFIX}{name}({type});" for name, type in _MAGNITUDES.items()),
    ]
)
"""On one line. With C's own prototypes, arguments are converted as a C compiler would."""


def as_opencl(text: str) -> str:
    text = _OPENCL_WORDS.sub(r"\1__", _DROPPED.sub("", _LONG_LONG.sub(r"\1", text)))
    for name in set(_DECLARED.findall(text)):
        text = re.sub(rf"\b{name}\b", f"{name}__", text)
    return _MATH.sub(rf"{_PREFIX}\1", text)


def as_written(name: str) -> str:
    renamed = re.fullmatch(rf"(?:{_OPENCL_WORDS.pattern[2:-2]}|{_SHORT_TYPES})__", name)
    return name[:-2] if renamed else name


def math_name(call: ir.Call) -> str:
    """The OpenCL built-in for a call into math.h; empty for any other call."""
    if call.function or not call.name.startswith(_PREFIX):
        return ""
    name = call.name.removeprefix(_PREFIX)
    return name if name in (*MATH_ARITY, *_CLASSES) else name.removesuffix("f")


def math_text(call: ir.Call, printer: Printer) -> str:
    """The conversions are spelled out, since they choose among OpenCL's overloads."""
    args = (
        f"({arg.type}){printer.text(arg, 13)}" if isinstance(arg, ir.Cast) else printer.text(arg, 1)
        for arg in call.args
    )
    name, given = math_name(call), ", ".join(args)
    if name in _MAGNITUDES:
        return f"(({_MAGNITUDES[name]})abs({given}))"
    return _ADAPTED[name][2].format(given) if name in _ADAPTED else f"{name}({given})"
