"""Learn what the store has of a folder's checkpoints."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination
from tasks.policy.retries import with_backoff
from trainflow.lifecycle.inventory import Extent, Inventory
from trainflow.lifecycle.notices import warn_of_damage


@task(
    name="list_published",
    task_run_name="list {destination.name}",
    cache_policy=NO_CACHE,
    persist_result=False,
    **with_backoff(lambda arguments: arguments["destination"].store.retries),
)
def list_published(destination: Destination, inventory: Inventory, extent: Extent = Extent.ALL) -> None:
    """Claim the run's NAME in the store, read its manifests into the inventory, and check the newest upload."""
    store = destination.open()
    store.claim(destination.owner)
    inventory.read_store(store, extent, check_newest=True)
    warn_of_damage(inventory)
