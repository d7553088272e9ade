import signal

from trainflow.processes import handle_signal


class Signals:
    """SIGUSR2 warns of the time limit or a preemption. SIGTERM means that the end has begun."""

    def __init__(self) -> None:
        self.warned = self.was_warned = self.terminated = False
        """Whoever heeds a warning takes `warned` back."""
        handle_signal(signal.SIGUSR2, self._note_warning)
        handle_signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        handle_signal(signal.SIGUSR1, lambda *_: None)

    def _note_warning(self, _number: int, _frame: object) -> None:
        self.warned = self.was_warned = True
