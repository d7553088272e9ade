"""`trainflow verify`."""

from typing import TYPE_CHECKING, Any

from rich.filesize import decimal
from rich.text import Text

from flows.cli.output import JsonFlag, emit, out
from flows.cli.transfers import CredentialsFlag, StoreOverrides, access, asked_for, bar
from trainflow.export_check import Check

if TYPE_CHECKING:
    from trainflow.store.run_store import RunStore


def verify(
    url: str,
    /,
    *,
    deep: bool = False,
    credentials: CredentialsFlag = None,
    overrides: StoreOverrides = (),
    json: JsonFlag = False,
) -> int:
    """Check uploads against their manifests. The exit status is 1 if any is not whole, or is archived.

    Damage is recorded in the store, so that status shows it and the next pretrain or publish mends it.

    Parameters
    ----------
    url
        URL/NAME/CHECKPOINT, or URL/NAME for all of a run's checkpoints and exports.
    deep
        Read every byte. Without it, an object that is unchanged since it was checked counts as whole.
    """
    from trainflow.config.paths import existing_location, naming
    from trainflow.store.run_store import RunStore

    with naming("URL"):
        url = existing_location(url)
    rows = []
    with access(asked_for(credentials, overrides)) as keys:
        store, only = RunStore.locate(url, keys)
        for name in [only] if only else sorted(store.published(), key=lambda name: ("/" in name, len(name), name)):
            rows.append(_check(store, name, deep))
            if not json:
                _show(rows[-1])
    whole = not any(row["problems"] for row in rows)
    if json:
        emit({"url": store.url, "deep": deep, "whole": whole, "uploads": rows})
    return int(not whole)


def _check(store: "RunStore", name: str, deep: bool) -> dict[str, Any]:
    from trainflow.store.damage import check_upload, read_manifest
    from trainflow.store.errors import Archived, Overtaken
    from trainflow.store.manifest import DamagedRecord

    try:
        if not (manifest := read_manifest(store, name)):
            return {"name": name, "problems": ["its manifest was removed just now"]}
        with bar(f"Verifying {name}") as report:
            found = check_upload(store, manifest, deep=deep, progress=report)
    except Archived as error:
        return {"name": name, "archived": True, "problems": [str(error)]}
    except (DamagedRecord, Overtaken) as error:
        return {"name": name, "problems": [str(error)]}
    problems = [f"{file} {problem}" for file, problem in found.items()]
    facts: dict[str, Any] = {
        "step": manifest.step,
        "files": len(manifest.files),
        "size": manifest.size,
        "level": manifest.level,
    }
    if manifest.is_export:
        facts["check"] = (manifest.check or Check.from_json(None)).to_json()
    return {"name": name, **facts, "problems": problems}


def _show(row: dict[str, Any]) -> None:
    if not row["problems"]:
        facts = f"{row['files']} file{'s' * (row['files'] > 1)}, {decimal(row['size'])}"
        facts += f", {Check.from_json(row['check'])}" if "check" in row else ""
        out.print(Text.assemble(("whole    ", "green"), f"{row['name']} ({facts})"), soft_wrap=True)
        return
    verdict = ("ARCHIVED ", "bold yellow") if row.get("archived") else ("DAMAGED  ", "bold red")
    out.print(Text.assemble(verdict, row["name"]), soft_wrap=True)
    for problem in row["problems"]:
        out.print(f"         {problem}".encode(errors="replace").decode(), soft_wrap=True)
