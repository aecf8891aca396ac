import math
from collections import Counter

import pytest
from support import TableJob, device

from hetsched.core.policies import find_policy
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Z90, Cost, Prediction

PAIR = [device("known"), device("new")]
TIMES = {"known": 1.0, "new": 0.1}


class Guesser:
    """Knows a device's time once it has run a job, and until then has a wide guess."""

    def __init__(self, guess, sigma):
        self.runs, self.revision = Counter(known=1), 0
        spread = math.exp(Z90 * sigma)
        self.guess = Prediction(guess, guess / spread, guess * spread, "a guess")

    def price(self, work, device, option):
        seconds, runs = TIMES[device.id], self.runs[device.id]
        prediction = Prediction(seconds, seconds, seconds, "history") if runs else self.guess
        return Cost(option, prediction.seconds, prediction, runs, runs)


@pytest.mark.parametrize("policy", ["throughput", "turnaround", "energy"])
@pytest.mark.parametrize("at_once", [1, 2, 3])
@pytest.mark.parametrize("sigma", [1.0, 2.0])
@pytest.mark.parametrize("guess", [0.3, 0.7, 0.999, 1.001, 1.5])
def test_an_unknown_device_is_tried_whichever_side_of_the_known_time_its_guess_is(
    policy, at_once, sigma, guess
):
    pricer = Guesser(guess, sigma)
    core, now = Scheduler(PAIR, find_policy(policy, PAIR), pricer), 0.0
    for first in range(0, 30, at_once):
        for id in range(first, first + at_once):
            core.submit(TableJob(id, TIMES), [], now)
        while grants := core.decide(now):
            now += max(TIMES[grant.device.id] for grant in grants)
            for grant in grants:
                pricer.runs[grant.device.id] += 1
                pricer.revision += 1
                core.finish(grant.job, now)
    assert pricer.runs.total() == 31 and pricer.runs["new"] >= 6
