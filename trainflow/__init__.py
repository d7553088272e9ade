"""The machinery under the flows. Compute nodes run parts of it, so nothing here imports Prefect."""
