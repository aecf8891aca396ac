"""Answering the platform's questions about one process's programs."""

import contextlib
import functools
import os
import socket
from pathlib import Path

from cachetools import LRUCache

from hetsched.broker import protocol, records
from hetsched.planner import messages
from hetsched.planner.analysis import Analysed, analyse
from hetsched.planner.folder import Folder

_KEPT_ANALYSES = 64
"""Each holds a program's tree. The rest are read again from the cache on disk."""


class Planner:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._programs: dict[int, messages.Program] = {}
        self._analyses: LRUCache[int, Analysed] = LRUCache(_KEPT_ANALYSES)

    def handle(self, message: messages.Program | messages.Launch) -> None:
        if isinstance(message, messages.Launch):
            capture = messages.from_bytes(message.capture)
            try:
                self.plan(self._analysed(message.program), message, message.opened, capture)
            finally:
                if capture:
                    Path(capture).unlink(missing_ok=True)
            return
        self._programs[message.id] = message
        if not self._folder.findings(message.digest):
            program = self._analysed(message.id)
            self._folder.keep(program.digest, program.facts, ())
            self._tell_daemon(program.description)

    def plan(
        self, program: Analysed, launch: messages.Shape, opened: int, capture: str
    ) -> records.Plan:
        from hetsched.planner.plans import Tuned, plan_for

        tuned: dict[int, Tuned] | None = {}
        if program.function(launch.kernel).is_tuned:
            from hetsched.planner.forms import tuned_forms  # loads the tuner

            tuned = tuned_forms(self._folder, program, launch, opened, capture)
        plan = plan_for(self._folder, program, launch, tuned)
        earlier = self._folder.findings(program.digest)
        self._folder.keep(program.digest, program.facts, [*earlier, plan])
        return plan

    def _analysed(self, id: int) -> Analysed:
        if id not in self._analyses:
            told = self._programs[id]
            recipe = messages.Recipe.of(told.recipe)
            self._analyses[id] = analyse(
                self._folder, told.digest, recipe, told.opened, told.build_ns
            )
        return self._analyses[id]

    def _tell_daemon(self, description: protocol.Described) -> None:
        """A socket's path may have only about a hundred bytes, so this goes through the folder."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, folder := os.open(self._folder.setup.daemon, os.O_PATH))
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(1.0)
            connection.connect(f"/proc/self/fd/{folder}/socket")
            connection.sendall(protocol.line(description))


@functools.cache
def planner_of(folder: Path) -> Planner:
    return Planner(Folder(folder))
