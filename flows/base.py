"""What every flow shares: it finds a Prefect server, or starts the local one, and its runs carry our tag."""

import getpass
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, overload
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.context import FlowRunContext, SyncClientContext, TagsContext, TaskRunContext
from prefect.exceptions import ObjectNotFound, Pause
from prefect.flow_engine import run_flow
from prefect.runtime import flow_run
from prefect.settings import (
    get_current_settings,
)
from prefect.states import Cancelled, Pending
from prefect.utilities.callables import get_call_parameters
from pydantic import SecretStr
from pydantic_core import to_jsonable_python

from flows import server
from flows.masking import MaskingHandler, hidden_parameters, hide_stored_parameters, mask_what_prefect_tells
from flows.refusals import server_address
from flows.wording import reword_what_prefect_tells
from tasks.naming import first_name
from tasks.policy.heartbeats import HEARTBEAT_SECONDS, end_heartbeats, tag_this_flow_run
from tasks.policy.history import on_a_worker
from tasks.policy.ownership import TAG, is_our_deployment, is_our_entrypoint
from tasks.policy.settings import changed_settings
from tasks.policy.slots import release_idle_slots
from tasks.policy.stopping import signals_unmasked
from trainflow.advice import for_a_form
from trainflow.config.paths import no_current_folder, trim
from trainflow.errors import FlowCancelled
from trainflow.progress import Once, waiting_for
from trainflow.secret_values import masked_text

P = ParamSpec("P")
R = TypeVar("R")

# What the machinery logs inside a flow belongs in that flow's log in the UI.
log = logging.getLogger("trainflow")
log.setLevel(logging.INFO)
_to_ui = MaskingHandler()
_to_ui.addFilter(lambda _record: bool(FlowRunContext.get() or TaskRunContext.get()))
# Weeks of the trainer's output would swamp the server. An artifact holds its end.
_to_ui.addFilter(lambda record: record.name not in {"trainflow.output", "trainflow.progress"})
_to_ui.addFilter(Once(lambda: flow_run.id))
log.addHandler(_to_ui)
reword_what_prefect_tells()
mask_what_prefect_tells()

# At exit these warn that they are still sending, which is only their job.
for sender in "EventsWorker", "APILogWorker":
    logging.getLogger(sender).setLevel(logging.ERROR)

DEFAULT_POOL = "trainflow"

_ending = ContextVar[ExitStack | None]("ending", default=None)
"""Is closed once Prefect has ended a flow that was called here."""


@contextmanager
def connected() -> Iterator[None]:
    """Use the Prefect server that the user configured, or else the local one."""
    settings: dict[str, Any] = {
        "client": {"max_retries": 8},  # Rides out eight minutes without a server, where the default gives one.
        "flows": {"heartbeat_frequency": HEARTBEAT_SECONDS},
    }
    if not get_current_settings().api.url:
        if not server.find():
            log.info("Starting the local Prefect server. The first start takes half a minute.")
        with waiting_for("the local Prefect server") if server.find() else nullcontext():
            local = server.start()
        log.info(
            "Local Prefect server: %s (password in %s; stop it with `trainflow server stop`)",
            local.url,
            server.password_file(),
        )
        settings["api"] = {"url": f"{local.url}/api", "auth_string": SecretStr(local.password)}
        settings["ui_url"] = f"{local.url}/v2"
    with changed_settings(**settings):
        yield


class ConnectedFlow(Flow[P, R]):
    """A flow that can be called with no server configured."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if FlowRunContext.get():
            return super().__call__(*args, **kwargs)
        # One client for all of it: each costs 50 ms.
        with signals_unmasked(), connected(), SyncClientContext.get_or_create() as context:
            return_type: Any = "state" if kwargs.pop("return_state", False) else "result"
            wait_for = kwargs.pop("wait_for", None)
            parameters = get_call_parameters(self.fn, args, kwargs)
            with waiting_for(f"the Prefect server at {server_address()}"):
                run = self._create_run(context.client, parameters)
            with ExitStack() as ending:
                ending.callback(_ending.reset, _ending.set(ending))
                return run_flow(self, run, parameters, wait_for, return_type)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server is told of them."""
        try:
            # Prefect's own imports FastAPI, which takes a quarter of a second. Ours are all pydantic's types.
            plain = dict(to_jsonable_python(parameters))
        except ValueError:
            plain = super().serialize_parameters(parameters)
        return hidden_parameters(plain)

    def _create_run(self, client: SyncPrefectClient, parameters: dict[str, Any]) -> FlowRun:
        # Not `prefect.tags`, which tasks inherit. A task with a tag asks the server for a slot before it starts.
        tags = sorted({TAG, *TagsContext.get().current_tags})
        shown = self.serialize_parameters(parameters)
        if deployment := self._deployment(client):
            # The UI offers Cancel and Retry only for a deployment's runs. No worker takes one that is already pending.
            return client.create_flow_run_from_deployment(deployment, parameters=shown, state=Pending(), tags=tags)
        return client.create_flow_run(self, parameters=shown, state=Pending(), tags=tags)

    def _deployment(self, client: SyncPrefectClient) -> UUID | None:
        """The user's own deployment of this flow, if `trainflow deploy` has made one."""
        for pool in getpass.getuser(), DEFAULT_POOL:
            with suppress(ObjectNotFound):
                found = client.read_deployment_by_name(f"{self.name}/{pool}")
                if self._is_started_by(found):
                    return None if found.global_concurrency_limit else found.id
        return None

    def _is_started_by(self, deployment: DeploymentResponse) -> bool:
        """Another team may have a deployment of the same name, and the UI's Retry would then run their code."""
        function = inspect.unwrap(self.fn)
        if is_our_entrypoint(f"{function.__module__}.{function.__name__}"):
            return is_our_deployment(deployment)
        place, _, name = (deployment.entrypoint or "").replace(":", ".").rpartition(".")
        file = place if place.endswith(".py") else f"{place.replace('.', '/')}.py"
        return name == function.__name__ and Path(inspect.getfile(function)).match(file)


class FormFlow(ConnectedFlow[P, R]):
    """One of our own flows, whose parameters may come from a form and be read by a worker."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except Pause:
            if FlowRunContext.get():
                raise
            raise FlowCancelled("The flow run was paused in Prefect. Resume it there, or run this again.") from None

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """A field that was left blank was not given."""
        optional = {name for name, one in inspect.signature(self.fn).parameters.items() if one.default is None}
        blank = [name for name in optional if isinstance(text := parameters.get(name), str) and not trim(text)]
        with _as_a_form_on_a_worker():
            return super().validate_parameters(parameters | dict.fromkeys(blank))


@contextmanager
def _as_a_form_on_a_worker() -> Iterator[None]:
    """There, paths have no folder to start at, and advice can name no flag."""
    with ExitStack() as stack:
        if on_a_worker():
            stack.enter_context(no_current_folder())
            stack.enter_context(for_a_form())
        yield


@overload
def flow(function: Callable[P, R], /) -> Flow[P, R]: ...
@overload
def flow(**options: Any) -> Callable[[Callable[P, R]], Flow[P, R]]: ...
def flow(function: Any = None, /, **options: Any) -> Any:
    """Prefect's `flow` decorator, for a `ConnectedFlow`."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        return ConnectedFlow(_body(function, nullcontext), **options)

    return decorate(function) if function else decorate


def form_flow(**options: Any) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """As `flow`, for a `FormFlow`. A user's own deployment may pull code, and so have a folder for relative paths."""
    return lambda function: FormFlow(_body(function, _as_a_form_on_a_worker), **options)


def _body(function: Callable[P, R], around: Callable[[], AbstractContextManager[None]]) -> Callable[P, Any]:
    @wraps(function)
    def body(*args: P.args, **kwargs: P.kwargs) -> Any:
        if not on_a_worker() and (ui := get_current_settings().ui_url):
            logging.getLogger("trainflow.output").info("In the Prefect UI: %s/runs/flow-run/%s", ui, flow_run.id)
        ending = _ending.get()
        _ending.set(None)  # A subflow's end is not this one's.
        try:
            with signals_unmasked(), around(), _until_its_end():
                hide_stored_parameters()
                tag_this_flow_run()
                return function(*args, **kwargs)
        except FlowCancelled as cancel:
            return Cancelled(message=masked_text(str(cancel)), data=cancel)
        finally:
            release_idle_slots()
            if ending:
                ending.enter_context(waiting_for("the last tasks to end, and for the Prefect server"))

    return body


@contextmanager
def _until_its_end() -> Iterator[None]:
    """A worker that shuts down may leave the flow run Running, which is then for the automation to see."""
    try:
        yield
    except (Exception, Pause):
        end_heartbeats()
        raise
    end_heartbeats()


def name_after(verb: str, parameter: str) -> Callable[[], str]:
    """Names a flow run for the file that a parameter gives, with its folder, since many are `experiment.yaml`."""

    def name() -> str:
        given = flow_run.parameters[parameter]
        first, *others = (given or ["nothing"]) if isinstance(given, list) else [given]
        named = f"{verb} {'/'.join(Path(first).absolute().parts[-2:])}"
        return first_name(f"{named} and {len(others)} more" if others else named)

    return name
