"""The benchmarks, by topic. `make bench` runs them all, and `python -m benchmarks.X.Y` one."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # for its simulated cards and clusters
