"""The app that the local server runs: Prefect's own, except that on SQLite its transactions wait for each other.

Prefect begins most transactions as DEFERRED, reads, and then writes. If another connection is writing by then, or has
written since the read, SQLite refuses at once, whatever its busy timeout. Prefect answers 503, and the UI gives up.
"""

# ruff: noqa: E402
from trainflow.processes import spare_the_collector

spare_the_collector()

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from prefect.server.api.server import create_app as create_prefect_app
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.server.utilities.database import get_dialect
from prefect.settings import get_current_settings
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction

WAIT_SECONDS = 60  # The busy timeout that Prefect gives SQLite.


class QueuedSqliteConfiguration(AioSqliteConfiguration):
    """Runs transactions in order of arrival, each with SQLite's write lock from its start.

    Prefect reads outside transactions, bar a few small queries, so reads do not wait.
    """

    def __init__(self, connection_url: str) -> None:
        super().__init__(connection_url)
        # Waiting in SQLite alone would be in no order, and would use up the pooled connections that reads need.
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def begin_transaction(
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AsyncGenerator[AsyncSessionTransaction, None]:
        """Wait for the earlier transactions, and begin as IMMEDIATE. Prefect answers a `TimeoutError` with 503."""
        # Without a limit, a transaction that is begun inside another would stop all writes for ever.
        async with asyncio.timeout(WAIT_SECONDS):
            await self._lock.acquire()
        try:
            # IMMEDIATE is still needed, since Prefect records events and task runs outside transactions.
            async with super().begin_transaction(session, with_for_update=True) as transaction:
                yield transaction
        finally:
            self._lock.release()


def create_app() -> FastAPI:
    """The factory that uvicorn calls. Any database but SQLite keeps Prefect's configuration."""
    url = get_current_settings().server.database.connection_url
    if url and get_dialect(url.get_secret_value()).name == "sqlite":
        set_database_config(QueuedSqliteConfiguration(url.get_secret_value()))
    return create_prefect_app()
