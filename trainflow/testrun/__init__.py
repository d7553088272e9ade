"""Runs the files of a test suite on groups of devices. Standard library only, since compute nodes import it."""
