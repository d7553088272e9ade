"""The DAGs. Each runs as `python -m flows.NAME`, as `trainflow NAME`, or as a Prefect deployment."""
