"""Join a cluster, or say soon why that is not possible."""

import logging
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from hwbench.errors import InputError, quote

AUTO = "auto"
_HOST_AND_PORT = re.compile(r"(?:([A-Za-z0-9_.-]{1,253})|\[([0-9A-Fa-f:.]+)\]):([0-9]{1,5})")
_KNOCK_S, _TRIAL_S = 5, 20
_TRIAL = """
import sys, ray
try:
    ray.init(sys.argv[1], log_to_driver=False)
except Exception as error:
    print(error)
    sys.exit(1)
"""
_WHERE_TO_RUN = (
    "Run hwbench on one of its nodes, with the address that `ray start --head` printed; "
    "`ray status` shows whether the cluster is up"
)


def parse_address(text: str) -> str:
    address = text.strip()
    if address.casefold() == AUTO:
        return AUTO
    if "://" in address:
        raise InputError(
            f"--ray {quote(text)}: neither Ray Client nor the dashboard can stream records. Run "
            "hwbench on one of the cluster's nodes, with the head's HOST:PORT or with --ray auto"
        )
    host_and_port(address)
    return address


def host_and_port(address: str) -> tuple[str, int]:
    parts = _HOST_AND_PORT.fullmatch(address)
    if not parts or not 0 < int(parts[3]) < 1 << 16:
        raise InputError(
            f"--ray {quote(address)}: give the HOST:PORT that `ray start --head` printed "
            "(its port is usually 6379), or auto"
        )
    return parts[1] or parts[2], int(parts[3])


def require_ray() -> None:
    if find_spec("ray") is None:
        raise InputError(
            "--ray needs Ray, which is not installed: pip install ray, in the cluster's version"
        )


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address != AUTO:
        _knock(address)
    import ray

    _try_elsewhere(address)
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    try:
        socket.create_connection(host_and_port(address), _KNOCK_S).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"nothing answers at {address} ({cause}). {_WHERE_TO_RUN}") from None


def _try_elsewhere(address: str) -> None:
    """At a port that is not its own, Ray tries for many minutes and cannot be interrupted."""
    command = [sys.executable, "-c", _TRIAL, address]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_S, check=False
        )
    except subprocess.TimeoutExpired:
        cause = f"no success in {_TRIAL_S:g} s, as at the dashboard's port or from outside"
    else:
        if trial.returncode == 0:
            return
        cause = " ".join(trial.stdout.split()).rstrip(".") or "Ray gave no reason"
    raise InputError(f"could not join a Ray cluster at {address}: {cause}. {_WHERE_TO_RUN}")
