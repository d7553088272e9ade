"""Progress bars, as log records that only a terminal draws."""

import logging


def show_progress(doing: str, done: float, total: float) -> None:
    """Move a bar in the terminal. It goes away when `done` reaches `total`."""
    logging.getLogger("trainflow.progress").debug(doing, extra={"progress": (done, total)})
