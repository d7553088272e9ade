"""`trainflow shell`: one rank of a run to debug in. It is no job of the run's, and leaves no record in it."""
