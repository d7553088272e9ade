"""One Prefect task per concern, each with its own policy: cache key, retries, lease, artifact."""
