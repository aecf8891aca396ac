"""A real Slurm on loopback, with its files in one folder. Its cards are simulated. Needs root."""

import contextlib
import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
from daemon_support import until

NODES = {"n1": ("big", 2), "n2": ("small", 2), "n3": ("small", 1), "n4": (None, 0)}
"""Each one's type of card, and how many it has."""
PARTITIONS = [
    "PartitionName=new Nodes=n1 MaxTime=2-0",
    "PartitionName=old Nodes=n2,n3 MaxTime=2-0",
    "PartitionName=plain Nodes=n4 MaxTime=UNLIMITED Default=YES",
]
CALLS = ("sbatch", "squeue", "sinfo", "scancel", "sacct", "sacctmgr", "scontrol")
_DEVICE_FILES = ("null", "zero", "full", "random", "urandom")


def eventually(condition, seconds=90):
    return until(condition, seconds, pause=0.1)  # each look calls Slurm


class Cluster:
    """`environment` leads Slurm's commands to it, through wrappers that log each call."""

    def __init__(self, nodes=NODES, partitions=PARTITIONS, accounting=False, settings=()):
        up = {name for name, link in psutil.net_if_stats().items() if link.isup}
        assert up == {"lo"}, "Slurm listens on every address: use .ci/apart."
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        folder.chmod(0o755)
        self._nodes, self._accounting, self._processes = nodes, accounting, {}
        # Below the ports that the kernel gives out. In a namespace, process ids are small.
        first = 2000 + os.getpid() % 3000 * 10
        controller, self._dbd, self._sql, *ports = range(first, first + 3 + len(nodes))
        self._host = socket.gethostname().partition(".")[0]
        self._auth = ["AuthType=auth/munge", f"AuthInfo=socket={folder}/munge", "SlurmUser=root"]
        lines = [
            *("ClusterName=test", f"SlurmctldHost={self._host}(127.0.0.1)", *self._auth),
            *(f"SlurmctldPort={controller}", f"StateSaveLocation={folder}/state"),
            *(f"SlurmdSpoolDir={folder}/%n", f"SlurmdPidFile={folder}/%n.pid"),
            *(f"SlurmctldPidFile={folder}/controller.pid", "MailProg=/bin/true"),
            *("ProctrackType=proctrack/linuxproc", "TaskPlugin=task/none", "MpiDefault=none"),
            *("SelectType=select/cons_tres", "SelectTypeParameters=CR_CPU", "GresTypes=gpu"),
            *("SlurmdParameters=config_overrides", "ReturnToService=2"),
            *settings,
            *partitions,
        ]
        cards = []
        for (name, (card, count, *features)), port in zip(nodes.items(), ports, strict=True):
            about = f" Gres=gpu:{card}:{count}" * bool(card) + "".join(
                f" Features={own}" for own in features
            )
            where = f"NodeHostname={self._host} NodeAddr=127.0.0.1 Port={port}"
            lines.append(f"NodeName={name} {where} CPUs=4{about}")
            for file in itertools.islice(_DEVICE_FILES, count):
                cards.append(f"NodeName={name} Name=gpu Type={card} File=/dev/{file}")
        if accounting:
            lines += [
                "AccountingStorageType=accounting_storage/slurmdbd",
                *("AccountingStorageHost=127.0.0.1", f"AccountingStoragePort={self._dbd}"),
                *(f"AccountingStoragePass={folder}/munge", "AccountingStorageEnforce=limits,qos"),
            ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text("\n".join(cards) + "\n")
        (folder / "bin").mkdir()
        (folder / "calls").touch()
        (folder / "calls").chmod(0o666)
        self.environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
        }
        for name in CALLS:
            self.wrap(name)

    def wrap(self, name, before="", after=""):
        """Shell commands that run around each call of that program."""
        real = shutil.which(name, path="/usr/bin:/usr/local/bin")
        assert real, "The tests need Slurm: run `make test-slurm`."
        (new := self.folder / "new").write_text(
            f'#!/bin/bash\necho "$EPOCHREALTIME {name}" >> {self.folder}/calls\n{before}\n'
            f'{real} "$@"\nstatus=$?\n{after}\nexit $status\n'
        )
        new.chmod(0o755)
        new.replace(self.folder / "bin" / name)

    def calls(self, since=0.0):
        """The programs that have been called by their wrappers."""
        lines = map(str.split, (self.folder / "calls").read_text().splitlines())
        return [name for when, name in lines if float(when) >= since]

    def run(self, *words, check=True):
        """Not through a wrapper."""
        variables = os.environ | self.environment | {"PATH": "/usr/bin:/bin"}
        done = subprocess.run(
            list(map(str, words)), env=variables, capture_output=True, text=True, cwd=self.folder
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def jobs(self, field="%i", states="all"):
        return self.run("squeue", "-h", f"--states={states}", "-o", field).splitlines()

    def __enter__(self):
        try:
            self._start_all()
        except BaseException:
            print(*(path.read_text()[-1500:] for path in self.folder.glob("*.log")))
            self.__exit__()
            raise
        return self

    def _start_all(self):
        folder = self.folder
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
        self._start("munged", "munged", "-F", "--force", f"--socket={folder}/munge", *files)
        eventually((folder / "munge").exists)
        if self._accounting:
            self._start_database()
        self.start_controller()
        for name in self._nodes:
            (folder / name).mkdir()
            self._start(name, "slurmd", "-D", "-N", name)
        eventually(lambda: self.run("sinfo", "-h", "-o", "%T", check=False) == "idle")

    def _start_database(self):
        common = ["--no-defaults", f"--datadir={self.folder}/sql", "--innodb-log-file-size=8M"]
        subprocess.run(["mariadb-install-db", *common], check=True, capture_output=True)
        where = [f"--socket={self.folder}/sql.socket", "--bind-address=127.0.0.1"]
        options = ["--user=root", "--skip-grant-tables", f"--port={self._sql}"]
        self._start("sql", "mariadbd", *common, *where, *options)
        eventually((self.folder / "sql.socket").exists)
        lines = [
            *(*self._auth, f"DbdHost={self._host}", "DbdAddr=127.0.0.1", f"DbdPort={self._dbd}"),
            *("StorageType=accounting_storage/mysql", "StorageHost=127.0.0.1", "StorageUser=root"),
            *(f"StoragePort={self._sql}", f"PidFile={self.folder}/dbd.pid"),
        ]
        (self.folder / "slurmdbd.conf").touch(0o600)
        (self.folder / "slurmdbd.conf").write_text("\n".join(lines) + "\n")
        self._start("dbd", "slurmdbd", "-D")
        eventually(lambda: self.run("sacctmgr", "-i", "add", "cluster", "test", check=False))

    def start_controller(self):
        self._start("controller", "slurmctld", "-D")
        eventually(lambda: "UP" in self.run("scontrol", "ping", check=False))

    def stop_controller(self, kill=False):
        process = self._processes.pop("controller")
        process.kill() if kill else process.terminate()
        process.wait()

    def _start(self, name, *words):
        variables = os.environ | self.environment | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        with (self.folder / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                words, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/"
            )

    def clear(self):
        self.run("scancel", "--me", check=False)
        eventually(lambda: not self.run("squeue", "-h", "--me", check=False))

    def __exit__(self, *_):
        if "controller" in self._processes:
            with contextlib.suppress(AssertionError):
                self.clear()
        for process in reversed(self._processes.values()):
            with contextlib.suppress(psutil.Error):
                for own in [process, *psutil.Process(process.pid).children(recursive=True)]:
                    own.kill()
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
