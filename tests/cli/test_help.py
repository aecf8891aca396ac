import re

import typer

from hetsched.cli import app, helping


def test_help_shows_no_python_types_or_ranges():
    def texts(command, name):
        yield command.get_help(command.make_context(name, [], resilient_parsing=True))
        for own in getattr(command, "commands", {}).items():
            yield from texts(*reversed(own))

    helping.tidy(command := typer.main.get_command(app))
    text = "".join(texts(command, "hetsched"))
    assert "--devices TEXT" in text
    assert not re.findall(
        r"(?i)<(?:list|str|int|float|path)\S*|\S*x[<>]=\S*|\d{10}|\w\.\.\.\n  \w+  ", text
    )
