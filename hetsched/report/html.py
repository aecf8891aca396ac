"""Self-contained pages, which load nothing from elsewhere.

Text is escaped unless it is `Markup`, which only this package's functions make.
"""

import base64
import hashlib
import html
import re
from collections.abc import Iterable, Sequence

from hetsched.textfile import printable

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
.scrolls { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .8em 0 }
th, td { padding: .25em .7em; border-bottom: 1px solid #dde2e8; text-align: right }
td.figure, td.short, .whole { white-space: nowrap } p, li, .long { overflow-wrap: anywhere }
.short, .long { text-align: left } .long { min-width: 14em }
figure { margin: 0; min-width: 0 } figcaption { font-weight: 600 }
#notice, .trouble { color: #cc0000 }
.chart { display: flex; font-size: 12px } .chart > svg { flex: none } text { fill: #1c2430 }
.area { flex: 1; min-width: 0; padding: 0 26px 0 14px; container-type: inline-size }
.area > svg { width: 100%; overflow: visible }
@container (max-width: 380px) { .odd text { display: none } }
.zooms .area { overflow-x: auto } .zooms .ticks { display: none }
.zooms:has(.x1:checked) .ticks.x1, .zooms:has(.x10:checked) .ticks.x10,
.zooms:has(.x100:checked) .ticks.x100 { display: inline }
.zooms:has(.x10:checked) .area > svg { width: 1000% }
.zooms:has(.x100:checked) .area > svg { width: 10000% }
.grid { display: grid; gap: 1em 2em;
        grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)) }
.legend span { display: inline-block; max-width: 100%; margin-right: 1em }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""
PALETTE = (
    *("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377"),
    *("#ee7733", "#009988", "#332288", "#997700", "#99cc66", "#cc99cc"),
)
OTHER = "#b4bac2"
_SHORT_CHARACTERS = 24
"""A cell of up to so many, such as a name or a time, stays on one line."""
_QUANTITY = re.compile(r"\b\d[\d,.]* (?:[num]?s|min|h|days?|MB)\b")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-`, or at the end for nothing."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, Markup) else html.escape(printable(c)) for c in children)
    if name == "p" and not any(isinstance(child, Markup) for child in children):
        inner = _QUANTITY.sub('<span class="whole">\\g<0></span>', inner)
    return Markup(f"<{name}{pairs}>{inner}</{name}>")


def _attribute(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else html.escape(str(value))


def policy(script: str = "") -> str:
    """What the browser lets a page do. Only the live page has a script, to read itself again."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _POLICY + f"; connect-src 'self'; script-src 'sha256-{digest}'" * bool(script)


def page(title: str, *body: Markup, script: str = "") -> str:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy(script)}">'
        f'<link rel="icon" href="data:,">{tag("title", title)}<style>{_STYLE}</style>'
    )
    body += (tag("script", Markup(script)),) * bool(script)
    content = "\n".join([tag("h1", title), *body])
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{content}\n</body></html>\n'
    )


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> Markup:
    def cell(kind: str, column: int, text: str) -> Markup:
        length = "short" if len(text) <= _SHORT_CHARACTERS else "long"
        return tag(kind, text, class_=length if column < text_columns else "figure")

    def row(kind: str, cells: Sequence[object]) -> Markup:
        return tag("tr", *(cell(kind, column, str(own)) for column, own in enumerate(cells)))

    whole = tag("table", row("th", headings), *(row("td", cells) for cells in rows))
    return tag("div", whole, class_="scrolls")


def figures(pictures: dict[str, Markup]) -> Markup:
    """Pictures under their captions, side by side where there is room."""
    return tag(
        "div", *(tag("figure", tag("figcaption", k), v) for k, v in pictures.items()), class_="grid"
    )


def colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each of the first names. Use `OTHER` for the rest."""
    return dict(zip(names, PALETTE, strict=False))


def legend(named: dict[str, str]) -> Markup:
    entries = (
        tag("span", tag("i", style=f"background:{c}"), f"{name} ") for name, c in named.items()
    )
    return tag("p", *entries, class_="legend")
