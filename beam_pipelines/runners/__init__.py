"""Runs Beam pipelines: on this machine's worker processes, on Dask, or on Dataflow.

`launcher` is the way in. It reads Beam's flags, and picks the runner.
"""
