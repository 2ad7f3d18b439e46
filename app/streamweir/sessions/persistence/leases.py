"""Renews the leases of this process's runs, and polls for other replicas' aborts and steers."""

import asyncio
import os
import secrets
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.gateway.active_streams import CANCELLED_ERROR
from streamweir.sessions.persistence.database import SessionDatabase, SessionRow
from streamweir.sessions.persistence.journal import LEASE_LOST_ERROR
from streamweir.sessions.run_control import RunControl

POLL_INTERVAL_SECONDS: Final = 0.25
_RENEWALS_PER_LEASE: Final = 4


class LeaseManager:
    def __init__(self, database: SessionDatabase, duration_seconds: float) -> None:
        self.holder = f"{_get_pid_namespace_id()}:{os.getpid()}:{secrets.token_hex(4)}"
        self.duration_seconds = duration_seconds
        # By run id. A run is added before it acquires its lease.
        self.run_controls: dict[str, RunControl] = {}
        self._leased_run_ids: set[str] = set()
        self._database = database
        self._has_leases = asyncio.Event()

    def start_renewing(self, run_id: str) -> None:
        self._leased_run_ids.add(run_id)
        self._has_leases.set()

    def remove_run(self, run_id: str) -> None:
        del self.run_controls[run_id]
        self._leased_run_ids.discard(run_id)
        if not self._leased_run_ids:
            self._has_leases.clear()

    def has_live_run(self, row: SessionRow) -> bool:
        if row.holder == self.holder:
            return row.run_id in self.run_controls
        return bool(row.holder and row.is_leased and not _is_holder_dead(row.holder))

    async def run_renewal_loop(self) -> None:
        """One query serves all runs, and no query is sent while no run holds a lease."""
        renewed_at = 0.0
        while True:
            await self._has_leases.wait()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            # During a database outage, each run continues until its next commit fails.
            with suppress(GatewayError):
                now = time.monotonic()
                if now - renewed_at >= self.duration_seconds / _RENEWALS_PER_LEASE:
                    await self._renew_leases(list(self._leased_run_ids))
                    renewed_at = now
                await self._poll_control_requests()

    async def _renew_leases(self, run_ids: list[str]) -> None:
        renewed_ids = await self._database.write(
            lambda tables: tables.renew_leases(self.holder, run_ids, self.duration_seconds)
        )
        for run_id in run_ids:
            if run_id not in renewed_ids and (control := self.run_controls.get(run_id)):
                control.stop(LEASE_LOST_ERROR)

    async def _poll_control_requests(self) -> None:
        requests = await self._database.read(
            lambda tables: tables.read_control_requests(self.holder)
        )
        for run_id, is_aborting, steer_position in requests:
            if control := self.run_controls.get(run_id):
                control.steer(steer_position)
                if is_aborting:
                    control.stop(CANCELLED_ERROR)


@cache
def _get_pid_namespace_id() -> str:
    """Return an id that is equal for processes that share process ids. Empty except on Linux."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}-{Path('/proc/self/ns/pid').stat().st_ino}"
    return ""


def _is_holder_dead(holder: str) -> bool:
    """Detect a crash on this machine, so that recovery need not wait for the lease to expire."""
    namespace_id, process_id, _ = holder.split(":")
    if not namespace_id or namespace_id != _get_pid_namespace_id():
        return False
    try:
        # Signal 0 only checks that the process exists.
        os.kill(int(process_id), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
