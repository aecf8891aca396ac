"""The kernels of one segment. Each item of its result is pulled through the fused stages."""

from collections.abc import Callable, Sequence

from hetsched.variants.plans import BARRIER, OWN_VECTORS, vector_at
from hetsched.variants.streams.stages import Segment, Stage
from hetsched.variants.vectors import lane

SHORT_ROW = 16
"""A row up to this long has its length written into the code, so that its loop unrolls."""
Lanes = tuple[int, int, int]
"""A vector's width, and the rows and columns from one lane to the next."""
_ONE: Lanes = (1, 0, 0)


class SegmentKernels:
    """All take `out`, `in`, the zips' arrays, the scalars, the identity, and then `sizes`."""

    def __init__(self, segment: Segment, name: str, type: str, scalars: Sequence[str]) -> None:
        self._segment, self._name, self._type = segment, name, type
        self.zips = [stage for stage in segment.stages if stage.actor.kind == "zip"]
        self.rows, self.columns = segment.grid(segment.result)
        self._lengths = [
            segment.grid(s)[1] for s in (segment.source, *(z.source for z in self.zips))
        ]
        self.sizes = [self.rows, self.columns, *self._lengths]
        names = ["rows", "columns", "in_row", *(f"row{stage.number}" for stage in self.zips)]
        short = [
            bool(i) and n <= SHORT_ROW and self.rows > SHORT_ROW for i, n in enumerate(self.sizes)
        ]
        self._constants = "".join(
            f"const long {name} = {n};\n"
            for name, n, fixed in zip(names, self.sizes, short, strict=True)
            if fixed
        )
        self._params = ", ".join(
            [
                f"global {type} *restrict out, global const {type} *restrict in",
                *(f"global const {type} *restrict y{stage.number}" for stage in self.zips),
                *(f"{type} s_{scalar}" for scalar in scalars),
                *[f"{type} identity"] * bool(segment.reduction),
                *(
                    f"long {'unused_' * fixed}{name}"
                    for name, fixed in zip(names, short, strict=True)
                ),
            ]
        )

    def _kernel(self, more: str, body: str, suffix: str = "") -> str:
        head = f"kernel void {self._name}{suffix}({self._params}{more})"
        return f"{head} {{\n{self._constants}{body}\n}}\n"

    # Values

    def _load(
        self,
        array: str,
        index: Callable[[str, str], str],
        r: str,
        c: str,
        lanes: Lanes,
        strides: tuple[int, int] | None,
    ) -> str:
        width, down, right = lanes
        step = strides and down * strides[0] + right * strides[1]
        if width == 1 or step == 0:
            return f"({self._type}{width})" * (width > 1) + f"({array}[{index(r, c)}])"
        if step == 1:
            return vector_at(self._type, width, f"{array} + {index(r, c)}")
        places = (index(_plus(r, i * down), _plus(c, i * right)) for i in range(width))
        return f"({self._type}{width})({', '.join(f'{array}[{place}]' for place in places)})"

    def _apply(self, stage: Stage, items: list[str], r: str, c: str, lanes: Lanes) -> str:
        if stage.actor.kind == "zip":
            down, right = stage.along
            place = {(True, True): f"{{0}} * row{stage.number} + {{1}}", (True, False): "{0}"}.get(
                stage.along, "{1}"
            )
            strides = (down * (2 if right else 1), int(right))
            items = [*items, self._load(f"y{stage.number}", place.format, r, c, lanes, strides)]
        return stage.expression.call(f"actor{stage.number}", lanes[0], items)

    def _value(self, r: str, c: str, lanes: Lanes = _ONE, count: int | None = None) -> str:
        """After the first `count` stages, by default all."""
        stages, (width, down, right) = self._segment.stages[:count], lanes
        if not stages:
            return self._load("in", "{} * in_row + {}".format, r, c, lanes, (2, 1))
        stage, count, pops = stages[-1], len(stages) - 1, stages[-1].actor.pops
        if stage.actor.kind == "transpose":
            return self._value(c, r, (width, right, down), count)
        if not count and self._segment.reads_apart > 1:
            places = [f"({c} + {i} * (in_row / {pops}))" for i in stage.expression.items]
        else:
            places = [
                _plus(c if pops == 1 else f"({c} * {pops})", i) for i in stage.expression.items
            ]
            right *= pops
        items = [self._value(r, place, (width, down, right), count) for place in places]
        return self._apply(stage, items, r, c, lanes)

    def _fold(self, a: str, b: str, width: int = 1) -> str:
        stage = self._segment.reduction
        assert stage is not None
        return stage.expression.call(f"actor{stage.number}", width, [a, b])

    def _folded_lanes(self, terms: Sequence[str]) -> str:
        if len(terms) == 1:
            return terms[0]
        return self._fold(self._folded_lanes(terms[::2]), self._folded_lanes(terms[1::2]))

    def _place(self) -> str:
        apart = self._segment.writes_apart
        return "r * columns + " + (
            "c" if apart == 1 else f"c % {apart} * (columns / {apart}) + c / {apart}"
        )

    # For CPUs. A work-item takes `span` columns of `height` rows.

    def _block(self, body: str) -> str:
        start = """const long first = get_global_id(0) * span, top = get_global_id(1) * height;
            const long bottom = min(top + height, rows);"""
        whole = "const long columns = " in self._constants
        begin, end = ("0", "columns") if whole else ("first", "min(first + span, columns)")
        start += f"\nconst long begin = {begin}, end = {end};"
        return f"{OWN_VECTORS}\n" + self._kernel(
            ", long span, long height", f"{start}\nlong r = top;\n{body}"
        )

    def runs(self, width: int) -> str:
        """Vectors lie along a row."""
        lanes, type = (width, 0, 1), self._type
        vectors = f"for (; c + {width} <= end; c += {width}) "
        if self._segment.reduction is None:
            place = vector_at(type, width, "out + r * columns + c")
            store = f"{place} = {self._value('r', 'c', lanes)};"
            wide = f"{vectors}{store}\n" * (width > 1 == self._segment.writes_apart)
            row = f"{wide}for (; c < end; c++) out[{self._place()}] = {self._value('r', 'c')};"
        else:
            wide = f"""if (c + {width} <= end) {{
                {type}{width} totals = {self._value("r", "c", lanes)};
                c += {width};
                {vectors}totals = {self._fold("totals", self._value("r", "c", lanes), width)};
                total = {self._folded_lanes([lane("totals", i) for i in range(width)])};
            }}\n"""
            row = f"{type} total = identity;\n{wide * (width > 1)}{self._rest_of_row()}"
        return self._block(f"for (; r < bottom; r++) {{\nlong c = begin;\n{row}\n}}")

    def _rest_of_row(self) -> str:
        return f"""for (; c < end; c++) total = {self._fold("total", self._value("r", "c"))};
            out[get_global_id(0) * rows + r] = total;"""

    def across(self, width: int) -> str:
        """Each lane of a vector reduces a row of its own."""
        type = self._type
        return self._block(f"""for (; r + {width} <= bottom; r += {width}) {{
            {type}{width} totals = identity;
            for (long c = begin; c < end; c++) {{
                totals = {self._fold("totals", self._value("r", "c", (width, 1, 0)), width)};
            }}
            {vector_at(type, width, "out + get_global_id(0) * rows + r")} = totals;
        }}
        for (; r < bottom; r++) {{
            {type} total = identity;
            long c = begin;
            {self._rest_of_row()}
        }}""")

    # For GPUs. Neighbouring work-items take neighbouring items.

    def interleaved(self, items: int) -> str:
        body = f"""for (int i = 0; i < {items}; i++) {{
            const long at = (get_group_id(0) * {items} + i) * get_local_size(0) + get_local_id(0);
            const long r = {"0" if self.rows == 1 else "at / columns"}, c = at - r * columns;
            if (at < rows * columns) out[{self._place()}] = {self._value("r", "c")};
        }}"""
        return self._kernel("", body)

    def staged(self, group: int, items: int) -> str:
        """A group computes the window's input once, into a tile with its halo."""
        at, size = self._segment.window, group * items
        assert at is not None
        window, halo = self._segment.stages[at], self._segment.stages[at].actor.span - 1
        value = self._apply(
            window, [f"tile[i + {j}]" for j in window.expression.items], "r", "c", _ONE
        )
        for stage in self._segment.stages[at + 1 :]:
            value = self._apply(stage, [value], "r", "c", _ONE)
        body = f"""local {self._type} tile[{size + halo}];
        const long tiles = (columns + {size - 1}) / {size};
        const long r = get_group_id(0) / tiles, first = get_group_id(0) % tiles * {size};
        for (int i = get_local_id(0); i < {size + halo}; i += {group}) {{
            const long c = first + i;
            if (c < columns + {halo}) tile[i] = {self._value("r", "c", _ONE, at)};
        }}
        {BARRIER}
        for (int i = get_local_id(0); i < {size}; i += {group}) {{
            const long c = first + i;
            if (c < columns) out[{self._place()}] = {value};
        }}"""
        return self._kernel("", body)

    def tree(self, lanes: int, height: int) -> str:
        """`lanes` work-items share a row, or one of its `parts`, and a group has `height` rows."""
        body = f"""local {self._type} totals[{lanes * height}];
        const int slot = get_local_id(0), lane = slot % {lanes};
        const long part = get_group_id(0) % parts;
        const long r = get_group_id(0) / parts * {height} + slot / {lanes};
        {self._type} total = identity;
        for (long c = part * {lanes} + lane; r < rows && c < columns; c += parts * {lanes}) {{
            total = {self._fold("total", self._value("r", "c"))};
        }}
        totals[slot] = total;
        for (int reach = {lanes // 2}; reach; reach /= 2) {{
            {BARRIER}
            if (lane < reach) totals[slot] = {self._fold("totals[slot]", "totals[slot + reach]")};
        }}
        if (lane == 0 && r < rows) out[part * rows + r] = totals[slot];"""
        return self._kernel(", long parts", body)

    def merge(self) -> str:
        body = f"""const long r = get_global_id(0);
        if (r < rows) {{
            {self._type} total = identity;
            for (long part = 0; part < parts; part++) {{
                total = {self._fold("total", "in[part * rows + r]")};
            }}
            out[r] = total;
        }}"""
        return self._kernel(", long parts", body, "_merge")


def _plus(text: str, offset: int) -> str:
    return f"({text} + {offset})" if offset else text
