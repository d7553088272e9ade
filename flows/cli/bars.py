"""What a progress bar shows."""

from rich.filesize import decimal
from rich.progress import BarColumn, ProgressColumn, Task, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text


class _Rate(ProgressColumn):
    """For a task with the field `in_bytes`."""

    def render(self, task: Task) -> Text:
        if not task.fields.get("in_bytes") or task.speed is None:
            return Text()
        return Text(f"{decimal(int(task.speed))}/s", style="progress.data.speed")


def columns() -> list[ProgressColumn]:
    name = TextColumn("{task.description}", markup=False)
    return [name, BarColumn(), TaskProgressColumn(), _Rate(), TimeRemainingColumn()]
