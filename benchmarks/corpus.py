"""Reading other people's kernels, for the benchmarks that take folders of them."""

import re
from pathlib import Path

from hetsched.errors import HetschedError
from hetsched.kernel.analysis import read_program
from hetsched.kernel.source import load_source


def options_for(path, root):
    """Macros that the host would supply are set to 16, and each parent folder is searched."""
    options = [f"-I{folder}" for folder in path.parents if folder.is_relative_to(root)]
    for _ in range(8):
        errors = " ".join(read_program(load_source(path, options)).module.errors)
        missing = set(re.findall(r"undeclared identifier '([A-Z][A-Z_0-9]*)'", errors))
        if not missing:
            break
        options += [f"-D{name}=16" for name in sorted(missing)]
    return options


def programs(folders):
    """Each .cl file with its options, and its program or None."""
    for root in map(Path, folders):
        for path in sorted(root.absolute().rglob("*.cl")):
            try:
                options = options_for(path, root.absolute())
                program = read_program(load_source(path, options))
            except HetschedError:
                options, program = [], None
            yield path, options, None if program is None or program.module.errors else program
