"""One job's failure is its own, and never a hang."""

import numpy as np
import pytest
from support import KERNELS, PATIENCE, python

import hetsched


def test_a_policy_that_raises_at_any_point_of_a_stream():
    """In a process of its own, since a hang would outlast the test."""
    python(
        """
        import faulthandler, numpy as np, hetsched
        from support import KERNELS, PATIENCE
        faulthandler.dump_traceback_later(PATIENCE, exit=True)

        class Moody(hetsched.Policy):
            left = -1
            def choose(self, free):
                Moody.left -= 1
                if Moody.left == 0:
                    raise ValueError("no")
                group = next(iter(self.groups))
                able = [device for device in free if device.id in group.seconds]
                return hetsched.Choice(group.first, able[0]) if able else None

        with hetsched.Runtime(policy=Moody) as rt:
            bump, one = rt.program(KERNELS).bump, rt.devices[0]
            for calls in range(1, 5):
                a = rt.zeros(4, np.uint32)
                for _ in range(20):
                    bump((4,), None, a, device=one).result()
                Moody.left, jobs = calls, []
                while Moody.left > 0:
                    jobs.append(bump((4,), None, a, device=one))
                errors = [job.exception() for job in jobs]
                assert any(isinstance(error, ValueError) for error in errors)
                a.fill(1)
                bump((4,), None, a)
                assert a.get()[0] == 2
        """
    )


def test_two_jobs_that_raise_one_exception_object_fail_apart(rt):
    error = ValueError("shared")

    def fail(queue, a):
        raise error

    arrays = [np.zeros(4, np.uint32) for _ in range(3)]
    jobs = [rt.submit(fail, a) for a in arrays]
    assert [job.exception(PATIENCE) for job in jobs[:2]] == [error] * 2
    bump = rt.program(KERNELS).bump
    for a in arrays[:2]:
        bump((4,), None, a).result(PATIENCE)
        assert a[0] == 1
    with pytest.raises(ValueError, match="shared"):
        rt.wait()  # nobody has read the third


def test_arithmetic_on_a_managed_array_says_what_to_do(open_runtime):
    a = open_runtime().zeros(4)
    for compute in (lambda: 2 * a, lambda: a + a, lambda: -a, lambda: a < 1):
        with pytest.raises(hetsched.ArgumentError, match=r"get\(\)"):
            compute()
    assert (a + np.ones(4)).tolist() == [1] * 4
