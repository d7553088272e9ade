"""A flow run's name in the Prefect UI, which is all that the list of runs shows of one that is still Running.

Its state cannot say that it is in trouble: setting one would count as another run, and could undo a Cancel or a Pause.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from tasks.policy.history import on_a_worker
from tasks.policy.settings import impatient_client
from trainflow.secret_values import masked_text

ATTENTION = "needs-attention"
"""The tag of a flow run while one of its runs is in trouble."""
GIVEN_NAME = "trainflow.given-name"
"""The label that keeps the name that a flow run was created with, or nothing where no person chose that."""
_TROUBLE, _BETWEEN = "⚠ ", " · "


@dataclass
class _Name:
    title: str
    given: str = ""
    is_ours: bool = True
    """A flow of a user's own keeps its title."""
    shown: str = ""
    is_tagged: bool = False

    def text(self, notes: Sequence[str] = (), is_trouble: bool = False) -> str:
        text = f"{self.title} ({self.given})" if self.given and self.given != self.title else self.title
        return masked_text(_TROUBLE * is_trouble + _BETWEEN.join([text, *notes]))


_names: dict[UUID, _Name] = {}


def first_name(title: str) -> str:
    """For `flow_run_name`. The form fills in a random name, which cannot be told from a typed one, so both are kept."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    run = context.flow_run
    given = run.labels.get(GIVEN_NAME)
    if given is None and on_a_worker() and not run.auto_scheduled and not run.parent_task_run_id:
        given = run.name if run.run_count <= 1 else ""
        with suppress(httpx.HTTPError):
            context.client.update_flow_run_labels(run.id, {GIVEN_NAME: given})
    name = _names[run.id] = _Name(title, str(given or ""), is_tagged=ATTENTION in run.tags)
    name.shown = name.text()
    return name.shown


def drop_notes(run: FlowRun) -> None:
    """For a flow run that died with them in its name."""
    plain = _plain(run.name)
    if plain != run.name or ATTENTION in run.tags:
        run.tags = [tag for tag in run.tags if tag != ATTENTION]
        with get_client(sync_client=True) as client:
            client.update_flow_run(run.id, name=plain, tags=run.tags)


def show_name(title: str, notes: Sequence[str] = (), is_trouble: bool = False) -> None:
    """Name the flow run for its runs, and for what there is to know of them."""
    if not (context := FlowRunContext.get()) or not (run := context.flow_run):
        return
    name = _names.setdefault(run.id, _Name(_plain(run.name), is_ours=False, shown=run.name))
    name.title = title if name.is_ours else name.title
    if (text := name.text(notes, is_trouble)) == name.shown and is_trouble == name.is_tagged:
        return
    with suppress(httpx.HTTPError), impatient_client() as client:  # A name is no reason to fail a launch.
        if is_trouble == name.is_tagged:
            client.update_flow_run(run.id, name=text)
        else:
            others = [tag for tag in client.read_flow_run(run.id).tags if tag != ATTENTION]
            client.update_flow_run(run.id, name=text, tags=[*others, ATTENTION] if is_trouble else others)
        name.shown, name.is_tagged = text, is_trouble


def _plain(name: str) -> str:
    return name.removeprefix(_TROUBLE).partition(_BETWEEN)[0]
