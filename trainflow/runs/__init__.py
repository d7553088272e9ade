"""Runs: their folders, their frozen code, what a launch does to them, and how they stand."""
