"""Run any command as a local or Slurm job, exactly once, and find it again from any process.

`submit` and `watch` are the way in. This file imports neither, since compute nodes load the package with nothing but
the standard library.
"""
