"""Driving a real queue from a test."""

import contextlib
import json
import os
import signal

import psutil
from daemon_support import until
from support import cli

from hetsched.commands import batch_file
from hetsched.commands.queue import jobs, queues
from hetsched.commands.queue.files import QueueFiles, living_pid, process_mark


class Queue(QueueFiles):
    def submit(self, *argv, **options):
        """In this process, which saves starting Python. Gives the ids."""
        given = {
            name: value if isinstance(value, bool | list) else str(value)
            for name, value in options.items()
        }
        given |= {name: [given[name]] for name in ("after", "after_any") if name in given}
        requests = batch_file.of_command(
            list(map(str, argv)), given, lambda t: queues.ids_of(self, t)
        )
        return jobs.submit(self, requests)

    def shell(self, *scripts, **options):
        return [id for script in scripts for id in self.submit("sh", "-c", script, **options)]

    def entry(self, id):
        return self.store.entries([id])[0]

    def running(self, id):
        return until(lambda: (entry := self.entry(id)).state == "running" and entry)

    def outputs(self, ids):
        """Once they have succeeded."""
        entries = jobs.wait(self, ids)
        texts = [self.log(e.id, e.attempt).read_text() if e.started else "" for e in entries]
        assert {entry.state for entry in entries} == {"done"}, ([e.reason for e in entries], texts)
        return [text.strip() for text in texts]

    def runner(self):
        """Its process id, if one runs."""
        if (lock := self.take_lock()) is not None:
            return os.close(lock)
        pid = int((self.folder / "lock").read_text().strip() or 0)
        return pid if process_mark(pid) else None

    def kill_runner(self):
        os.kill(pid := until(self.runner), signal.SIGKILL)
        until(lambda: not process_mark(pid))
        os.close(until(self.take_lock))  # its other threads may outlive the first

    def close(self):
        jobs.cancel(self, self.store.entries())
        if (lock := self.take_lock()) is None:
            self.kill_runner()
        else:
            os.close(lock)
        for path in self.forkers.glob("*.pid"):
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                if pid := living_pid(path.read_text()):
                    psutil.Process(pid).kill()
        log = self.runner_log.read_text() if self.runner_log.exists() else ""
        assert "Traceback" not in log, log


def listed(**options):
    return {job["id"]: job for job in json.loads(cli("queue", "--json", **options).stdout)["jobs"]}
