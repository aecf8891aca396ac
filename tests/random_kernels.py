"""Seeded kernels with awkward index arithmetic, and no undefined behaviour."""

TYPES = ["int", "int", "uint", "long", "ulong", "short", "uchar"]


def expression(rng, names, depth=2):
    if not depth or rng.random() < 0.2:
        return rng.choice([*names, *names, "n", str(rng.randrange(12))])
    a, b, c = (f"({expression(rng, names, depth - 1)})" for _ in range(3))
    k = rng.randint(1, 9)
    return rng.choice(
        [
            *(f"{a} {op} {b}" for op in "++-&|"),
            *(f"{a} {op} {k}" for op in "**/%"),
            f"{a} >> {k % 4}",
            f"({rng.choice(TYPES)}){a}",
            f"{rng.choice(['min', 'max'])}((int){a}, (int){b})",
            f"{condition(rng, names)} ? {b} : {c}",
        ]
    )


def condition(rng, names):
    a, b = rng.choice(names), expression(rng, names, 1)
    test = f"{a} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} ({b})"
    return rng.choice([test, test, f"!({test})", f"({test} {rng.choice(['&&', '||'])} {a} > 3)"])


def statements(rng, names, store, depth=2):
    names, lines = [*names], []
    for _ in range(rng.randint(1, 3)):
        name, value = f"v{len(names)}", expression(rng, names)
        inner = statements(rng, names, store, depth - 1) if depth else ""
        match rng.randrange(5 if depth else 2):
            case 0:
                lines.append(f"{rng.choice(TYPES)} {name} = {value};")
                names.append(name)
            case 1:
                lines.append(f"{rng.choice(names)} {rng.choice(['=', '+=', '-='])} ({value}) % 7;")
            case 2:
                lines.append(f"if ({condition(rng, names)}) {{ {inner} }}")
            case 3:
                lines.append(f"if ({condition(rng, names)}) return; else {{ {inner} }}")
            case 4:
                body = statements(rng, [*names, name], store, depth - 1)
                head = f"for (int round = 0; round < {rng.choice(['n', '3'])}; round++)"
                lines.append(f"{head} {{ int {name} = round; {body} }}")
    return " ".join([*lines, store(expression(rng, names))])


def random_kernel(rng, name):
    """It sets cells of `y`, which has 4096, to 1. Work-items may choose the same cell."""
    body = statements(rng, ["i"], "{{ long at = {}; if (at >= 0 && at < 4096) y[at] = 1; }}".format)
    return f"kernel void {name}(global uint *y, int n) {{ int i = get_global_id(0); {body} }}"
