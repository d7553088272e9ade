"""A DAG of your own from the same tasks: `python publish_by_hand.py CHECKPOINT_DIR STORE_URL`."""

import sys
from pathlib import Path

from prefect import unmapped

from flows.base import flow
from tasks.convert import convert
from tasks.credentials import Destination
from tasks.upload import upload_export
from trainflow.checkpoints import Scanner
from trainflow.config.checkpoints import Convert
from trainflow.config.store import Store


@flow(name="publish-models")
def publish_models(directory: Path, url: str) -> list[str]:
    """Publish only the bf16 exports of the last three checkpoints, and return their URLs."""
    destination = unmapped(Destination(Store(url=url), directory.name, owner=str(directory)))
    checkpoints, work_dir = Scanner(directory).complete()[-3:], directory / ".trainflow"
    exports = convert.map(checkpoints, work_dir, unmapped(Convert(dtype="bf16")))
    shipped = upload_export.with_options(retries=10).map(destination, checkpoints, exports, work_dir)
    return [one["url"] for one in shipped.result() if one["status"] == "done"]


if __name__ == "__main__":
    print("\n".join(publish_models(Path(sys.argv[1]).absolute(), sys.argv[2])))
