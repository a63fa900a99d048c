"""Join the processes that torchrun started."""

import atexit
import os
import secrets
import socket
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import torch.distributed as dist

from distsgda.environment import variables
from distsgda.errors import PeerError, raise_if_out_of_memory

POLL_SECONDS, LAUNCHER_POLL_SECONDS = 0.01, 0.2
LOOPBACK = "127.0.0.1"


def is_launched() -> bool:
    """Whether this process is a rank, started by torchrun or joined to others by its script."""
    return dist.is_initialized() or "RANK" in os.environ


def connect(patience: timedelta) -> tuple[int, int]:
    """This rank and the world's size. Sets up torch's default group, unless a script has."""
    if not dist.is_initialized():
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=_die_with_torchrun, daemon=True).start()
        try:
            _join(patience)
        except (RuntimeError, ValueError, OSError) as error:
            raise_if_out_of_memory(error)
            reason = str(error).partition("\n")[0]
            raise PeerError(f"The ranks could not connect: {reason}") from error
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.get_rank(), dist.get_world_size()


def _die_with_torchrun() -> None:
    """Ranks outlive a torchrun that is killed, and would keep the run folder locked."""
    # launch/torchrun.py names itself, since it may be gone before this rank has imported torch.
    launcher = int(os.environ.get("DISTSGDA_LAUNCHER", os.getppid()))
    while os.getppid() == launcher:
        time.sleep(LAUNCHER_POLL_SECONDS)
    os._exit(PeerError.exit_code)


def loopback_on_one_host() -> AbstractContextManager[None]:
    """Process groups that are formed within it listen on loopback, if all ranks share a host.

    Gloo would listen on the address of the host's name, where other machines can reach it.
    """
    if not _on_one_host():
        return nullcontext()
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return variables(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback))


def _on_one_host() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")


def _join(patience: timedelta) -> None:
    if _on_one_host() and _serves_store_on_loopback():
        rank, size = 0, int(os.environ["WORLD_SIZE"])
        store = _loopback_store(int(os.environ["MASTER_PORT"]), size, patience)
    else:
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    attempt = dist.PrefixStore(_agree_on_attempt(store, rank, size, patience), store)
    with loopback_on_one_host():
        dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size, timeout=patience)


def _serves_store_on_loopback() -> bool:
    return (
        os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        and os.environ["RANK"] == "0"
        and os.environ.get("MASTER_ADDR") == LOOPBACK
        and "MASTER_PORT" in os.environ
    )


def _loopback_store(port: int, size: int, patience: timedelta) -> dist.Store:
    """Given an address, torch's store still listens on all of them. Given a socket, it does not."""
    listener = socket.create_server((LOOPBACK, port))
    return dist.TCPStore(LOOPBACK, port, size, True, patience, master_listen_fd=listener.detach())


def _agree_on_attempt(store: dist.Store, rank: int, size: int, patience: timedelta) -> str:
    """A key prefix that no earlier attempt has used.

    torchrun keeps its store across restarts, with the addresses of dead ranks in it, and its
    restart counts differ between hosts. So each rank asks under a fresh name, and rank 0 keeps
    answering until all have confirmed.
    """
    fresh = secrets.token_hex(8)
    if rank > 0:
        store.set(f"distsgda/asks/{rank}", fresh)
        attempt = store.get(f"distsgda/answer/{fresh}").decode()
        store.set(f"{attempt}/joined/{rank}", "")
        return attempt
    deadline = time.monotonic() + patience.total_seconds()
    missing = list(range(1, size))
    while missing := [peer for peer in missing if not store.check([f"{fresh}/joined/{peer}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"ranks {missing} did not start")
        for peer in missing:
            if store.check([f"distsgda/asks/{peer}"]):
                store.set(f"distsgda/answer/{store.get(f'distsgda/asks/{peer}').decode()}", fresh)
        time.sleep(POLL_SECONDS)
    return fresh
