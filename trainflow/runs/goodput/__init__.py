"""Where a run's wall time went: measured from its logged steps, and estimated for attempts that have none."""

from trainflow.runs.goodput.reading import account_for, measure
from trainflow.runs.goodput.splitting import split
from trainflow.runs.goodput.totals import Goodput, is_unplanned
from trainflow.runs.goodput.uses import METHODS, Stretch, Use

__all__ = ["METHODS", "Goodput", "Stretch", "Use", "account_for", "is_unplanned", "measure", "split"]
