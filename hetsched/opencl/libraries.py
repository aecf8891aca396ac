"""The libraries built from `native/`, which are absent if the install had no C compiler, and what
is known of the drivers' libraries without loading them.
"""

from pathlib import Path

LAYER = Path(__file__).with_name("layer.so")
PLATFORM = Path(__file__).with_name("platform.so")
CACHING_VENDORS = ("pocl", "nvidia", "oclgrind")
"""Their drivers keep built programs on disk, or have no use for a binary."""
