"""Self-contained pages, which load nothing from elsewhere.

Text is escaped unless it is `Markup`, which only this package's functions make.
"""

import html
from collections.abc import Iterable, Sequence

from hetsched.textfile import printable

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .8em 0 }
th, td { padding: .25em .7em; border-bottom: 1px solid #dde2e8; text-align: right }
.text { text-align: left; min-width: 7em } p, td, li { overflow-wrap: anywhere }
figure { margin: 0 } figcaption { font-weight: 600 }
svg { width: 100%; max-width: 760px; font-size: 12px } svg text { fill: #1c2430 }
.wide svg, .plotly-graph-div svg { max-width: none } .plotly-graph-div .icon { width: 1em }
.grid { display: grid; gap: 1em 2em;
        grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)) }
.legend span { display: inline-block; margin-right: 1em }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""
PALETTE = (
    *("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377"),
    *("#ee7733", "#009988", "#332288", "#997700", "#99cc66", "#cc99cc"),
)
OTHER = "#b4bac2"


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-`, or at the end for nothing."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, Markup) else html.escape(printable(c)) for c in children)
    return Markup(f"<{name}{pairs}>{inner}</{name}>")


def _attribute(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else html.escape(str(value))


def page(title: str, *body: Markup) -> str:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"{tag('title', title)}<style>{_STYLE}</style>"
    )
    content = "\n".join([tag("h1", title), *body])
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{content}\n</body></html>\n'
    )


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> Markup:
    def row(kind: str, cells: Sequence[object]) -> Markup:
        classes = ["text" if i < text_columns else "figure" for i in range(len(cells))]
        return tag(
            "tr", *(tag(kind, str(c), class_=k) for c, k in zip(cells, classes, strict=True))
        )

    return tag("table", row("th", headings), *(row("td", cells) for cells in rows))


def figures(pictures: dict[str, Markup]) -> Markup:
    """Pictures under their captions, side by side where there is room."""
    return tag(
        "div", *(tag("figure", tag("figcaption", k), v) for k, v in pictures.items()), class_="grid"
    )


def colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each of the first names. Use `OTHER` for the rest."""
    return dict(zip(names, PALETTE, strict=False))


def legend(named: dict[str, str]) -> Markup:
    entries = (tag("span", tag("i", style=f"background:{c}"), name) for name, c in named.items())
    return tag("p", *entries, class_="legend")
