import contextlib

import pytest
from queue_support import Queue
from slurm_support import Cluster, eventually

from hetsched.commands.queue import jobs
from hetsched.commands.queue.listing import slurm_id
from hetsched.commands.queue.slurm.files import SlurmFiles


class SlurmQueue(Queue, SlurmFiles):
    def submit(self, *argv, **options):
        return super().submit(*argv, slurm=True, **options)

    def ended(self, id):
        return jobs.wait(self, [id])[0]

    def handed(self, id):
        """Its id in Slurm."""
        return eventually(lambda: slurm_id(self.entry(id)))


@pytest.fixture
def start(home, tmp_path, monkeypatch):
    """Starts a cluster, and gives it with an empty queue."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            cluster = stack.enter_context(Cluster(**options))
            for name, value in cluster.environment.items():
                monkeypatch.setenv(name, value)
            monkeypatch.chdir(tmp_path)
            (queue := SlurmQueue(home.parent / "slurm@test")).prepare()
            stack.callback(queue.close)
            return cluster, queue

        yield start
