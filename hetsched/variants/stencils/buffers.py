"""Which buffer holds each time level of a stencil's grids, from launch to launch."""

from collections.abc import Iterator
from typing import NamedTuple

from hetsched.variants.stencils.pipeline import Pipeline, name_and_age


class Place(NamedTuple):
    slot: int
    """Among the call's arguments, followed by the scratch."""
    offset: int = 0


class Buffers:
    """Levels are never copied along the way. New ones take the place of those that have aged."""

    def __init__(self, p: Pipeline, cells: int) -> None:
        self._p, self.spares = p, 0
        self._homes = {
            name: [Place(p.arrays.index(name), i * cells) for i in range(count)]
            for name, count in p.levels.items()
            if count
        }
        self._levels = {name: list(self._homes.get(name, ())) for name in p.targets}
        """Oldest first."""
        self._new: dict[str, Place] = {}
        self._free: dict[str, list[Place]] = {name: [] for name in p.targets}

    def holding(self, array: str) -> Place:
        name, age = name_and_age(array)
        if age is None:
            return Place(self._p.arrays.index(name))
        return self._levels[name][-age] if age else self._new[name]

    def take(self, name: str) -> Place:
        if self._free[name]:
            return self._free[name].pop(0)
        self.spares += 1  # the first scratch buffer is the kernel's own
        return Place(len(self._p.arrays) + len(self._p.scalars) + self.spares)

    def written(self, name: str, place: Place) -> None:
        """By one stage of a step."""
        self._free[name] += [self._new[name]] if name in self._new else []
        self._new[name] = place

    def end_step(self) -> None:
        while self._new:
            name, place = self._new.popitem()
            self.advance(name, [place])

    def advance(self, name: str, newer: list[Place]) -> None:
        levels = self._levels[name] + newer
        self._free[name] += levels[: len(newer)]
        self._levels[name] = levels[len(newer) :]

    def homeward(self) -> Iterator[tuple[Place, Place]]:
        """Copies, each to and from, that leave every level in its slot of the user's array."""
        for name, homes in self._homes.items():
            moves = {to: at for to, at in zip(homes, self._levels[name], strict=True) if to != at}
            self._free[name] = [place for place in self._free[name] if place not in homes]
            while moves:
                if (to := next((to for to in moves if to not in moves.values()), None)) is None:
                    waiting, spare = next(iter(moves)), self.take(name)
                    yield spare, moves[waiting]
                    moves[waiting] = spare
                else:
                    yield to, moves.pop(to)
