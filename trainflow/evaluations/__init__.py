"""Evaluations: which pairs of checkpoint and evaluation there are, and what each scored."""
