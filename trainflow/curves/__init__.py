"""A run's training curve: read from what its trainer writes, recorded by its job, and watched for divergence.

The node runner has this package, so it needs only the standard library.
"""
