"""Prefect's answers to "is this done?", "is someone doing it?" and "try again?", and how a task is told to stop."""
