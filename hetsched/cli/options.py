"""The options that `run`, `batch`, `submit` and `edit` share. `commands.options` reads them."""

import enum
from typing import Annotated

import typer

RUN_SETTINGS = {"allow_interspersed_args": False}


class Kind(enum.StrEnum):
    cpu = "cpu"
    gpu = "gpu"
    accelerator = "accelerator"


Allowed = Annotated[
    str | None, typer.Option("--devices", help="Which of the daemon's devices it may have.")
]
Size = Annotated[
    float | None, typer.Option(help="The amount of work. Default: the bytes of the files named.")
]
Priority = Annotated[int | None, typer.Option(metavar="N", help="Higher goes first. Default: 0.")]
Gpus = Annotated[int | None, typer.Option(metavar="N", help="So many whole cards; 0 for none.")]
Cpus = Annotated[
    int | None, typer.Option(metavar="N", help="So many cores. Default: as many as it has used.")
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The card memory that it needs: 500M, 8G.")
]
Share = Annotated[
    bool, typer.Option("--share", help="It may run beside other such jobs on a card.")
]
Time = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Your estimate, until it has been timed: 2h.")
]
Deadline = Annotated[
    str | None, typer.Option(metavar="WHEN", help="When it should have ended: 18:00, or 2h.")
]
Timeout = Annotated[
    str | None, typer.Option(metavar="DURATION", help="End it after running so long: 90s, 15m.")
]
At = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Do not start it before then: 22:00, or 2h.")
]
Pretend = Annotated[
    Kind | None, typer.Option(help="The type that the device reports itself to be.")
]
Fill = Annotated[
    bool,
    typer.Option("--fill", help="Replace {device}, {threads} and the like in its arguments."),
]
PerLaunch = Annotated[
    bool,
    typer.Option("--per-launch", help="Place each launch, and hold no device in between."),
]
NoSplit = Annotated[
    bool, typer.Option("--no-split", help="On the platform, keep each launch on one device.")
]
Slurm = Annotated[
    bool | None,
    typer.Option(
        "--slurm/--local", help="Slurm's nodes, or this machine. Default: HETSCHED_QUEUE."
    ),
]
Sbatch = Annotated[
    list[str] | None,
    typer.Option(metavar="OPTION", help="Passed on to sbatch, as in --sbatch --account=lab."),
]
