"""The libraries built from `native/`. Without a C compiler at install, they are absent."""

from pathlib import Path

LAYER = Path(__file__).with_name("layer.so")
PLATFORM = Path(__file__).with_name("platform.so")
