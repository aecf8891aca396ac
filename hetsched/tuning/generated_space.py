"""The forms that a generator of loops, streams or stencils offers for one call on one device."""

import math
import random

from hetsched.errors import UsageError
from hetsched.tuning.space import MAX_FORMS
from hetsched.variants.forms import Form
from hetsched.variants.plans import Generator, Plan, Target


class GeneratedSpace:
    """The forms are in the model's order, so the first is its best guess."""

    def __init__(self, generator: Generator, target: Target) -> None:
        self._generator, self._target = generator, target
        choices = generator.choices(target)
        if len(choices) > MAX_FORMS:
            choices = [choices[0], *random.Random(0).sample(choices[1:], MAX_FORMS - 1)]
        self._seconds = {
            Form(choices=tuple(c.items())): generator.seconds(c, target) for c in choices
        }
        self.forms = sorted(self._seconds, key=self._seconds.__getitem__)
        self.refusals: list[str] = []
        self._columns = list(
            dict.fromkeys(
                (key, value if isinstance(value, str) else None)
                for choice in choices
                for key, value in choice.items()
            )
        )

    def __contains__(self, form: Form) -> bool:
        return form in self._seconds

    def named(self, variant: str) -> Form:
        """The model's favourite among those whose name has all of these comma-separated parts."""
        wanted = {part.strip() for part in str(variant).split(",")}
        for form in self.forms:
            if wanted <= set(str(form).split(", ")):
                return next((f for f in self.forms if str(f) == variant), form)
        raise UsageError(
            f"No variant of this call is {variant!r} on {self._target.profile.name}. One is "
            f"'{self.forms[0]}', and variants() lists them all."
        )

    def coordinates(self, form: Form) -> list[float]:
        choice = dict(form.choices)
        return [
            math.log2(1 + int(choice.get(key, 0))) if word is None else choice.get(key) == word
            for key, word in self._columns
        ]

    def candidate(self, form: Form) -> Plan:
        return self._generator.plan(dict(form.choices), self._target)

    def predicted_seconds(self, form: Form) -> float:
        return self._seconds[form]
