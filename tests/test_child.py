"""The child process that compilers, the tuner and `map` work in."""

import atexit
import os

import pytest
from daemon_support import until
from support import python

from hetsched.child import Child, ChildEnded


def linger_at_exit(sign, go):
    def linger():
        sign.touch()
        until(go.exists)

    atexit.register(linger)
    return os.getpid()


class Releasing:
    """An argument that lets the child go on, once the call has begun to send it."""

    def __init__(self, go, size):
        self.go, self.size = go, size

    def __reduce__(self):
        self.go.touch()
        return bytes, (bytes(self.size),)


@pytest.mark.parametrize("size", [1, 1 << 24], ids=["small", "more than a socket holds"])
def test_a_call_that_meets_an_idle_child_on_its_way_out_is_answered(tmp_path, size):
    sign, go = tmp_path / "leaving", tmp_path / "go"
    with Child(idle_seconds=0.5) as child:
        first = child.call(linger_at_exit, sign, go)
        until(sign.exists)
        assert child.is_running
        assert child.call(len, Releasing(go, size)) == size
        assert child.call(os.getpid) != first


@pytest.mark.parametrize("status", [0, 3])
def test_a_function_that_ends_the_process_is_not_called_again(status):
    with Child(idle_seconds=60) as child:
        with pytest.raises(ChildEnded) as ended:
            child.call(os._exit, status)
        assert ended.value.status == status


def test_the_answer_to_an_interrupted_call_is_not_given_to_the_next():
    done = python("""
        import os, signal
        from hetsched.child import Child
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Child() as child:
            try:
                child.call(os.system, f"kill -INT {os.getpid()}; sleep 1")
            except KeyboardInterrupt:
                print(child.call(str, "fresh"))
    """)
    assert done.stdout == "fresh\n"
