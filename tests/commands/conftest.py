import pytest
from queue_support import Queue


@pytest.fixture
def idle_queue(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (queue := Queue(home)).prepare()
    yield queue
    queue.close()


@pytest.fixture
def queue(daemon, idle_queue):
    return idle_queue
