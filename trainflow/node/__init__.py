"""The node runner: what runs inside a job. It needs the shared file system and the standard library, nothing else.

One `job` process leads each job, outside `srun` and any container. It takes the claim, picks the checkpoint and the
nodes, restarts and requeues. One `task` process in each task has the user's command as its child. One `record`
process beside the leader follows the training curve.
"""
