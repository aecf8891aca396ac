"""A launch that is split while the daemon grants the devices."""

import numpy as np
from support import KERNELS, PATIENCE

from hetsched.history.summary import open_history


def test_pieces_go_through_the_daemon(daemon, open_runtime):
    with open_runtime() as rt:
        bump, a = rt.program(KERNELS).bump, rt.zeros(4096, np.uint32)
        jobs = [bump((4096,), None, a, split=True) for _ in range(5)]
        jobs[-1].result(PATIENCE)
        assert all(len({part.device for part in job.parts}) == 2 for job in jobs)
        assert "says the daemon" in jobs[0].reason and (a.get() == 5).all()
    daemon.stop()
    history = open_history()
    runs = [*history.runs(*history.sessions())]
    assert {(run.variant, run.allowed) for run in runs} == {("pieces", ())}
