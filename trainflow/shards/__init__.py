"""Decide which shards each checkpoint trains on, before anything is queued."""

from trainflow.shards.plan import Plan, make_plan

__all__ = ["Plan", "make_plan"]
