import time


def wait_for(condition, what="a condition", seconds=180):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.1)
    return value


def ending(client, flow_run):
    """A flow run's final state."""
    return wait_for(lambda: (state := client.read_flow_run(flow_run).state).is_final() and state, "the flow's end")
