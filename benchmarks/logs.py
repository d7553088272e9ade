"""What syncing a growing log costs in a versioned bucket on MinIO: `python -m benchmarks.logs [SYNCS]`.

The log grows to 100 MB in equal steps. The default is a week of syncs, one every five minutes.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from tests.store.proxy import proxy_to
from tests.support import services

SIZE, WEEK, NAME = 10**8, 7 * 24 * 12, "logs/attempt-1/rank-0.log"


def measure(folder, server, proxy, syncs):
    from trainflow.store.pieces import open_log
    from trainflow.store.run_store import RunStore
    from trainflow.store.sync import sync

    client, bucket, log = server.client(), server.new_bucket(), folder / "rank-0.log"
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    store, step, started = RunStore(f"s3://{bucket}/run"), SIZE // syncs, time.monotonic()

    def report(moment):
        pages = client.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix="run/")
        stored = sum(version["Size"] for page in pages for version in page.get("Versions", []))
        sent, size = sum(request.size for request in proxy.requests), log.stat().st_size
        objects = len(store.backend.entries("logs"))
        print(f"{moment}: log {size:,}, sent {sent:,} ({sent / size:.2f}x), in all versions {stored:,}", end=" ")
        print(f"({stored / size:.2f}x), {objects} objects, {len(proxy.requests):,} requests")
        with open_log(store.backend, NAME) as file:
            assert file.read() == log.read_bytes()

    for _ in range(syncs):
        with log.open("ab") as file:
            file.write(os.urandom(step).hex().encode()[: step - 1] + b"\n")
        sync(store, {NAME: log}, growing=True)
    report(f"after {syncs} syncs in {time.monotonic() - started:.0f} s")
    sync(store, {NAME: log})
    report("once it has ended")
    print(f"sending it whole each time would be {step * syncs * (syncs + 1) // 2:,} bytes")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        services.isolate(folder := Path(scratch))
        with services.minio_server(folder) as server, proxy_to(server.endpoint) as proxy:
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            measure(folder, server, proxy, int(sys.argv[1]) if sys.argv[1:] else WEEK)


if __name__ == "__main__":
    main()
