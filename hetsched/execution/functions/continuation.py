"""`JobFuture.then`: a function that is placed once an earlier job has given its result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hetsched.core.values import Demand
from hetsched.errors import ArgumentError
from hetsched.execution.functions.call import Call
from hetsched.execution.functions.functions import map_arrays
from hetsched.execution.jobs.tasks import Task
from hetsched.memory.array import Array


class Continuation(Call):
    """The result's PyOpenCL objects are treated as arguments. Its other arrays just pass."""

    _result: Any = None

    def follow(self, earlier: Task, outcome: Callable[[], Task]) -> None:
        """`outcome` holds the failure, which for one launch of a batch is not the batch's."""
        self.follows, self._outcome = [earlier], outcome

    def check_inputs(self) -> bool:
        if self.failure is None and self.follows and (report := self._outcome().report):
            return self._fail_after(report, "")
        return super().check_inputs()

    def needs(self) -> Demand | None:
        if self.follows:
            self._result, self.follows = self.follows[0].value, ()
            map_arrays(self._result, self._if_foreign(self._note))
            try:
                self.allowed = self.near_its_objects(tuple(self.allowed))
            except ArgumentError as error:
                self.failure = error
                return None
        return super().needs()

    def _handed_over(self) -> Any:
        args, kwargs = super()._handed_over()
        result = self.follows[0].value if self.follows else self._result
        return (map_arrays(result, self._if_foreign(self._hand_over)), *args), kwargs

    @staticmethod
    def _if_foreign(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda value: value if isinstance(value, Array | np.ndarray) else change(value)

    def drop_references(self) -> None:
        super().drop_references()
        self.follows, self._result = (), None
        vars(self).pop("_outcome", None)
