"""The store: checked uploads, and getting them back. Trainers and notebooks need only these three functions."""

from trainflow.store.objects import exists, load, save

__all__ = ["exists", "load", "save"]
