"""What is kept of a compiler's output."""

import re
from collections import Counter
from collections.abc import Mapping


def tally(listing: str, classes: Mapping[str, str]) -> dict[str, int]:
    """Instructions by class. `classes` has a pattern for the opcodes of each."""
    opcodes = Counter(
        re.findall(r"(?m)^(?:\s+/\*\w+\*/)?\s+(?:@!?\w+\s+)?([A-Za-z][\w.]+)", listing)
    )
    return {
        name: sum(count for opcode, count in opcodes.items() if re.match(pattern, opcode))
        for name, pattern in classes.items()
    }
