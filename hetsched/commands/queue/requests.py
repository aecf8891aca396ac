"""From a command or a batch file to the jobs to queue. A fault is raised before any is queued."""

import os
from functools import cache
from pathlib import Path

from hetsched.commands import batch_file
from hetsched.commands.identity import check_words, find_program
from hetsched.history.jobs import Request


def checked(shared: Request, file: Path | None) -> list[Request]:
    """A line's own --size and --priority replace those of `shared`."""
    if shared.devices:
        from hetsched.opencl.selectors import parse_selectors

        parse_selectors(shared.devices)
    if shared.per_launch:
        from hetsched.commands.per_launch import check_installed

        check_installed()

    @cache
    def find(word: str, path: str | None) -> None:
        if not shared.after:  # or an earlier job may yet make it
            find_program(word, os.environ if path is None else {"PATH": path}, Path(shared.folder))

    def check(request: Request) -> Request:
        check_words(request.argv, request.size)
        find(request.argv[0], request.variables.get("PATH"))
        return request

    if file is None:
        variables, argv = batch_file.split_variables(list(shared.argv))
        return [check(shared._replace(argv=argv, variables=variables))]
    requests = []
    for line in batch_file.read_lines(file):
        size = shared.size if line.size is None else line.size
        priority = shared.priority if line.priority is None else line.priority
        own = shared._replace(
            argv=line.argv, variables=line.variables, line=line.number, size=size, priority=priority
        )
        with batch_file.naming(file, line.number):
            requests.append(check(own))
    return requests
