"""Seeded C from all of its syntax for expressions, initialisers and statements.

Nothing in it is undefined, and nothing is rounded: signed operands are kept small, every float
is a small whole number or a half, and each statement has at most one side effect on a variable.
So any two right translations agree to the bit.
"""

import random

UNSIGNED = ["unsigned", "unsigned long", "unsigned char", "unsigned short"]
SIGNED = ["int", "long", "signed char", "short"]
LITERALS = [
    *("0", "1", "7", "0x1F", "017", "3u", "0xFFFFFFFFu", "4294967296", "5L", "9UL", "'a'", "'\\n'"),
    *("';'", "'\\xff'", "0x8000000000000000", "2147483648", "sizeof(long)", "sizeof(short[3])"),
]
RARE = [
    *("~0ULL >> 56", "1LL << 40", "(long)(2 * 0.5L)", "(0 ?: 4)", "({ 3; })", "(long long)-1 >> 3"),
    *("_Generic(1, int: 2, default: 3)", "__builtin_choose_expr(1, 5, 6)", "__extension__ 7"),
    *("_Alignof(long)", "(int){6}", '"abc"[1]', "__builtin_offsetof(Outer, y)"),
]
TYPES = """
typedef struct { unsigned x, y; } Pair;
typedef struct { struct { unsigned x, y; } in; unsigned x;
    union { unsigned y, z; }; unsigned t[3]; } Outer;
typedef union { unsigned whole; unsigned char part[4]; } Bytes;
enum Colour { RED, GREEN = 5, BLUE };
static unsigned twice(unsigned v) { return v * 2 + 1; }
static int pick(int a, int b) { return a < b ? a : b; }
static unsigned ratio(unsigned a, unsigned b) { return a / b; }
"""


class Expressions:
    """`leaves` gives texts of any integer type. `rare` is the chance of an exotic construct."""

    def __init__(self, seed, rare=0.004):
        self.rng, self.rare = random.Random(seed), rare

    def pick(self, *options):
        chosen = self.rng.choice(options)
        return chosen() if callable(chosen) else chosen

    def any(self, leaves, depth=2):
        """Of some integer type."""
        if self.rng.random() < self.rare:
            return f"({self.pick(*RARE)})"
        if depth <= 0:
            return self.pick(*leaves) if self.rng.random() < 0.75 else self.pick(*LITERALS, "BLUE")
        pick = self.pick

        def x():
            return self.any(leaves, depth - pick(1, 1, 2))

        def u():
            return f"({pick(*UNSIGNED[:2])}){x()}"

        def small():
            return f"({pick(*SIGNED[2:], 'unsigned char')}){x()}"

        def guarded():
            d, op = f"({x()} & 3)", pick("/", "%")
            return pick(
                lambda: f"{d} ? {x()} {op} {d} : {x()}",
                lambda: f"{d} != 0 && {u()} {op} {d} > 2",
                lambda: f"{d} == 0 ? 9 : ratio({x()}, {d})",
            )

        return "({})".format(
            pick(
                lambda: f"{u()} {pick(*'+-*')} {x()} % 65536u",
                lambda: f"{small()} {pick(*'+-*')} {small()}",
                lambda: f"{x()} {pick(*'&|^')} {x()}",
                lambda: f"{x()} {pick('<', '<=', '>', '>=', '==', '!=', '&&', '||')} {x()}",
                lambda: f"{x()} {pick(*'/%')} {pick('3', '7u', '16', '5L')}",
                lambda: f"{u()} << ({x()} & 31)",
                lambda: f"{x()} >> {pick('1', '7', '31')}",
                lambda: f"{pick('~', '!', '+', '- -', '-')}{small()}",
                lambda: f"-{u()}",
                lambda: f"({pick(*UNSIGNED, *SIGNED)}){x()}",
                lambda: f"{x()} ? {x()} : {x()}",
                lambda: f"{x()}, {x()}",
                lambda: f"{pick('twice(', 'pick(3, ')}{x()})",
                lambda: f"({pick('int', 'long', 'short')})({self.real(leaves, depth - 1)})",
                lambda: f"{self.real(leaves, depth - 1)} {pick('<', '>=')} {small()}",
                guarded,
            )
        )

    def real(self, leaves, depth):
        a = f"({self.pick('float', 'double')})(signed char){self.any(leaves, depth)}"
        b = self.pick("0.5f", "2.0", "0x1.8p1f", "1e1", ".5", "-4.f")
        return f"({a} {self.pick(*'+-*')} {b})"


class Statements(Expressions):
    """A function's body. Its variables are in `names`, and `store(text)` gives an output."""

    count, rounds = 0, "n"
    """The last is the bound of its loops."""

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def declaration(self, leaves, places):
        """Adds what it declares to both lists."""
        pick, v = self.pick, self.fresh()

        def x():
            return self.any(leaves, 1)

        outer = [f"{v}.{field}" for field in ("in.x", "in.y", "x", "y", "z", "t[0]", "t[2]")]
        pair, array = [f"{v}.x", f"{v}.y"], [f"{v}[0]", f"1[{v}]", f"(*({v} + 3))"]
        text, new = pick(
            lambda: (f"{pick(*UNSIGNED)} {v} = {x()};", [v]),
            lambda: (f"{pick(*UNSIGNED)} {v} = {x()}, {v}b = {v};", [v, f"{v}b"]),
            lambda: (f"unsigned {v} = {{{x()}}};", [v]),
            lambda: (f"Pair {v} = {{{x()}{pick('', ',', f', {x()}')}}};", pair),
            lambda: (f"Pair {v} = {{.y = {x()}{pick('', f', .x = {x()}')}}};", pair),
            lambda: (f"Pair {v} = (Pair){{.x = {x()}, {x()}}};", pair),
            lambda: (f"Outer {v} = {{{x()}, {x()}, {x()}}};", outer),
            lambda: (f"Outer {v} = {{.x = {x()}, .t = {{[2] = {x()}}}, .in = {{.y = 2}}}};", outer),
            lambda: (f"unsigned {v}[4] = {{{x()}, {x()}}};", array),
            lambda: (f"unsigned {v}[] = {{[3] = {x()}, [0] = {x()}, 8}};", array),
            lambda: (
                f"unsigned {v}[2][2] = {{{x()}, {x()}, {x()}}};",
                [f"{v}[1][0]", f"{v}[0][1]"],
            ),
            lambda: (f"Bytes {v} = {{{x()}}};", [f"{v}.whole", f"{v}.part[1]"]),
            lambda: (
                f"Pair {v}s = {{{x()}, 1}}, *{v} = &{v}s;",
                [f"{v}->x", f"(*{v}).y", f"{v}s.x"],
            ),
        )
        if self.rng.random() < 8 * self.rare:
            text, new = pick(
                (f"Outer {v} = {{.in.y = {x()}, 4}};", outer),
                (f"Bytes {v} = {{.part = {{1, 2}}}};", [f"{v}.whole"]),
                (f"unsigned {v}[4] = {{[0 ... 3] = 5}};", array),
                (f"typedef struct {{ unsigned y, x; }} Pair{v}; Pair{v} {v} = {{1, 2}};", pair),
                (f"volatile unsigned {v} = {x()};", [v]),
                (f"unsigned {v} __attribute__((aligned(16))) = {x()};", [v]),
            )
        if self.rng.random() < 0.25:
            text, leaves[:] = f"{text} const {pick(*SIGNED)} {v}c = {x()};", [*leaves, f"{v}c"]
        leaves += new
        places += new
        return text

    def effect(self, leaves, places):
        pick, place, x = self.pick, self.pick(*places), self.any(leaves)
        return pick(
            lambda: f"{place} {pick('=', '^=', '|=', '&=')} {x}",
            lambda: f"{place} {pick('+=', '-=', '*=')} (unsigned){x}",
            lambda: f"{place} {pick('>>=', '<<=')} {x} & 7",
            lambda: f"{place} {pick('/=', '%=')} ({x} & 7) + 1",
            lambda: pick(f"{place}++", f"--{place}", f"(void)({place} = {x})"),
            lambda: f"{x} {pick('&&', '||')} ({place} += 3)",
            lambda: f"{place} = 2, {pick(*places)} ^= {x}",
        )

    def block(self, leaves, places, store, depth, jumps=()):
        leaves, places, pick = [*leaves], [*places], self.pick

        def test():
            return f"{self.any(leaves, 1)} % {pick(2, 3)}"

        def inner(more=(), jumps=jumps):
            return f"{{ {self.block([*leaves, *more], places, store, depth - 1, jumps)} }}"

        def loop():
            k, n, within = self.fresh(), self.rounds, (*jumps, "break", "continue")
            type, end = pick(*UNSIGNED, *SIGNED), pick("3", n, f"({self.any(leaves, 0)} & 3)")
            body = inner([k], within)
            return pick(
                f"for ({type} {k} = 0; {k} < 3 && {k} < {end}; {k}++) {body}",
                f"for (int {k} = 0, {k}b = ';'; {k} < {n};) {{ {k} += {k}b / 40; {body} }}",
                f"for (int {k} = {n}; {k}--;) {body}",
                f"{{ int {k} = 0; for (;;) {{ if (++{k} > {n}) break; {body} }} }}",
                f"{{ int {k} = 3; while ({k}-- > 0) {body} }}",
                f"{{ int {k} = 0; do {body} while (++{k} < {n}); }}",
            )

        def switch():
            within = (*jumps, "break")
            first = "case 0 ... 1" if self.rng.random() < 8 * self.rare else "case 0: case 1"
            return (
                f"switch ({self.any(leaves, 1)} & 7) {{ {first}: {inner((), within)} default: "
                f"{inner((), within)} break; case GREEN: {inner((), within)} }}"
            )

        def skip():
            label = self.fresh()
            return f"if ({test()}) goto {label}; {inner()} {label}:;"

        simple = [
            lambda: self.declaration(leaves, places),
            lambda: self.declaration(leaves, places),
            lambda: f"{self.effect(leaves, places)};",
            lambda: f"{self.effect(leaves, places)};",
            lambda: store(self.any(leaves)),
            lambda: f"if ({test()}) {pick(*jumps, '')};",
        ]
        nested = [
            lambda: f"if ({test()}) {inner()}",
            lambda: f"if ({test()}) {inner()} else if ({test()}) {inner()} else {inner()}",
            *(loop, loop, switch, inner),
            *[skip] * (self.rng.random() < 8 * self.rare),
        ]
        lines = [pick(*simple, *nested[: len(nested) * bool(depth)]) for _ in range(pick(1, 2, 3))]
        return "\n".join([*lines, *(store(place) for place in places[-4:])])
