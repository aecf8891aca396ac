"""The daemon's process: the lock, the devices, the log, and then the server."""

import logging
import logging.handlers
import math
import os
import warnings

from hetsched.broker import protocol
from hetsched.broker.address import Address
from hetsched.daemon.coordinator import Coordinator
from hetsched.daemon.server import Server, log
from hetsched.daemon.survey import survey
from hetsched.errors import DaemonError
from hetsched.opencl import visibility

_LOG_BYTES = 1 << 20


def run_daemon(
    address: Address,
    selection: str,
    policy: str,
    overdue: float,
    idle_exit: float | None,
    quiet: bool,
    group: int | None,
) -> None:
    if group is None:
        address.prepare()
    else:
        address.share_with(group)
    if not address.take_lock():
        raise DaemonError(f"A daemon is already running, as process {address.holder()}.")
    with warnings.catch_warnings(record=True) as left_out:
        listing = survey(address, selection)
    devices = [device for device, _ in listing]
    coordinator = Coordinator(devices, policy, address.host_folder, overdue)
    _start_log(address, quiet)
    for warning in left_out:
        log.warning("%s", warning.message)
    access = {device.id: way for device, way in listing}
    welcome = protocol.Welcome(
        protocol.VERSION,
        os.getpid(),
        policy,
        selection,
        devices,
        access,
        visibility.settings(),
        not left_out,
        places_programs=True,
    )
    log.info("process %d serves %s under %s", os.getpid(), ", ".join(access), policy)
    try:
        Server(address, coordinator, welcome, idle_exit or math.inf, group).serve()
    except Exception as error:
        log.exception("it failed")
        raise DaemonError(f"The daemon failed: {error}. See {address.log}.") from None
    finally:
        coordinator.close()
        log.info("stopped after %d jobs", coordinator.finished)


def _start_log(address: Address, quiet: bool) -> None:
    file = logging.handlers.RotatingFileHandler(address.log, "a", _LOG_BYTES, 1)
    handlers: list[logging.Handler] = [file] if quiet else [file, logging.StreamHandler()]
    warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=handlers)
