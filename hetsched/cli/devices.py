"""`hetsched devices`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hetsched.cli.options import Sbatch
from hetsched.cli.output import JsonFlag, console, note, print_json

if TYPE_CHECKING:
    from hetsched.opencl.discovery import Found

DevicesOption = Annotated[
    str | None,
    typer.Option(
        "--devices", help="Selectors such as gpu,cpu@0-5. Default: HETSCHED_DEVICES, or all."
    ),
]


def devices(
    selection: DevicesOption = None,
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Run each device's smoke test again.")
    ] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="List Slurm's kinds of node.")] = False,
    sbatch: Sbatch = None,
    json: JsonFlag = False,
) -> None:
    """List the devices, which share hardware, and why any is unusable."""
    if slurm or sbatch:
        return _kinds_of_node(selection or "all", tuple(sbatch or ()), json)
    from hetsched.home import host_folder
    from hetsched.opencl import discovery
    from hetsched.opencl.selectors import format_cores
    from hetsched.report.terminal import table

    found, notes = discovery.survey(selection, host_folder(), recheck)
    others = _other_cards([f for f in found if not f.problem], selection)
    if not found and not others:
        raise discovery.no_device(notes)
    entries: list[dict[str, Any]] = [
        {
            "id": f.device.id,
            "name": f.device.name,
            "kind": f.device.kind,
            "vendor": f.device.vendor,
            "platform": f.facts.platform,
            "driver": f.device.driver,
            "cores": f.device.cores,
            "memory_bytes": f.facts.memory,
            "doubles": f.facts.doubles,
            "images": any(f.facts.max_image),
            "shares_hardware_with": [
                o.device.id for o in found if o is not f and o.device.resources & f.device.resources
            ],
            "usable": not f.problem,
            "problem": f.problem or None,
        }
        for f in found
    ]
    for line in notes:
        note(line)
    if json:
        return print_json({"devices": entries, "other_cards": others})
    headings = ["id", "kind", "name", "cores", "shares hardware with", "state", "memory"]
    rows = [
        [
            *(e["id"], e["kind"], e["name"], format_cores(e["cores"])),
            ", ".join(e["shares_hardware_with"]),
            "ready" if e["usable"] else "unusable",
            f"{e['memory_bytes'] / 2**30:.1f} GiB",
        ]
        for e in entries
    ]
    rows += [
        [o["id"], "gpu", o["name"], "", "", "for commands", f"{o['memory_bytes'] / 2**30:.1f} GiB"]
        for o in others
    ]
    out = console()
    out.print(table(headings, rows, text_columns=6))
    for entry in entries:
        if entry["problem"]:
            out.print(f"\n{entry['id']} is unusable: {entry['problem']}")
    if others:
        out.print("\nA card without a usable OpenCL driver serves `run`, `batch` and the queue.")
    if any(entry["shares_hardware_with"] for entry in entries):
        out.print("\nDevices that share hardware take turns: each job gets the one that suits it.")


def _other_cards(usable: list["Found"], selection: str | None) -> list[dict[str, Any]]:
    from hetsched.broker.protocol import Access
    from hetsched.daemon.survey import without_opencl
    from hetsched.opencl import cards

    offered = [(f.device, Access(card=cards.find(f.device.chip, f.facts.uuid))) for f in usable]
    selection = os.environ.get("HETSCHED_DEVICES", "") if selection is None else selection
    return [
        {"id": device.id, "name": device.name, "memory_bytes": device.global_mem_size}
        for device, access in without_opencl(offered, selection)
        if access.card
    ]


def _kinds_of_node(selection: str, passed: tuple[str, ...], json: bool) -> None:
    from hetsched.commands.queue.slurm import client, kinds, survey
    from hetsched.core.values import format_seconds
    from hetsched.report.terminal import table

    found = kinds.selected(kinds.read(slurm := client.Slurm()), selection)
    entries: list[dict[str, Any]] = [
        {
            "id": kind.id,
            "partition": kind.partition,
            "card": kind.card or None,
            "features": kind.features,
            "nodes": kind.nodes,
            "cards": kind.cards,
            "free_cards": kind.free_cards,
            "cores": kind.cores,
            "free_cores": kind.free_cores,
            "limit_seconds": kind.limit if kind.limit < float("inf") else None,
            "preemptible": kind.is_preemptible,
            "usable": not problem,
            "problem": problem or None,
        }
        for kind in found
        for problem in [survey.refusal(slurm, kind, passed, dict(os.environ))]
    ]
    if json:
        return print_json({"devices": entries})
    rows = [
        [
            *(e["id"], ",".join(e["features"])),
            "unusable" if e["problem"] else "preemptible" if e["preemptible"] else "ready",
            e["nodes"],
            f"{e['free_cards']:,} of {e['cards']:,}" if e["card"] else "",
            f"{e['free_cores']:,} of {e['cores']:,}",
            format_seconds(e["limit_seconds"]) if e["limit_seconds"] else "none",
        ]
        for e in entries
    ]
    headings = ["kind", "features", "state", "nodes", "free cards", "free cores", "time limit"]
    (out := console()).print(table(headings, rows, text_columns=3))
    for entry in (entry for entry in entries if entry["problem"]):
        out.print(f"\nSlurm takes no job on {entry['id']}: {entry['problem']}")
