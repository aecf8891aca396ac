"""The one notion of a space of variants that the tuner knows."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from hetsched.kernel.info import ProgramInfo
from hetsched.variants.forms import Form, Shape
from hetsched.variants.plans import Plan

MAX_FORMS = 5_000


class Candidate(NamedTuple):
    """It takes the same arguments as the original."""

    program: ProgramInfo
    kernel: str
    shape: Shape

    @property
    def name(self) -> str:
        return self.kernel


class Space(Protocol):
    refusals: list[str]
    """Why a kind of variant is missing."""

    @property
    def forms(self) -> Sequence[Form]:
        """The first is the original, whose output the others must match."""

    def coordinates(self, form: Form) -> Sequence[float]:
        """Forms that lie close should take about as long."""

    def candidate(self, form: Form) -> Candidate | Plan:
        """Raises a `HetschedError` if there is no such thing after all."""

    def predicted_seconds(self, form: Form) -> float | None: ...
