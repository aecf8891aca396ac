"""What the tuner has measured of one kernel or routine."""

from collections.abc import Iterable

from hetsched.history.tunings import Trial
from hetsched.tuning.selection import Selector


class Trials:
    def __init__(self) -> None:
        self.trials: dict[tuple[object, ...], Trial] = {}
        self._selectors: dict[str, Selector] = {}

    def learn(self, trials: Iterable[Trial]) -> None:
        self.trials.update((trial[:3], trial) for trial in trials)
        self._selectors = {}

    def selector(self, key: str) -> Selector:
        if (selector := self._selectors.get(key)) is None:
            selector = self._selectors[key] = Selector(
                t for t in list(self.trials.values()) if t.device == key
            )
        return selector
