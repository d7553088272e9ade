"""A plan's document as two tables of text, for the terminal and for the Prefect UI."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def plan_tables(plan: Mapping[str, Any], max_segments: int) -> list[Table]:
    """Of more than `max_segments` segments, the middle ones are left out."""
    segments, previous = [], 0
    for number, segment in enumerate(plan["segments"], 1):
        totals = (number, segment["step"] - previous, segment["step"], segment["tokens"])
        shards = " + ".join(f"{len(source['shards']):,}" for source in segment["sources"])
        samples = " + ".join(f"{source['samples']:,}" for source in segment["sources"])
        segments.append([*(f"{total:,}" for total in totals), shards, samples])
        previous = segment["step"]
    header = ["segment", "steps", "ends at step", "tokens by then", "shards", "samples"]
    if len(segments) > max_segments:
        segments[max_segments // 2 : -(max_segments // 2)] = [["..."] * len(header)]

    sources = [
        [
            source["manifest"],
            f"{source['wanted_share']:.1%}",
            f"{source['share']:.1%}",
            f"{source['samples']:,}",
            f"{source['passes']:,.2f}",
            f"{source['unused_shards']:,}",
            f"{source['unused_samples']:,}",
        ]
        for source in plan["sources"]
    ]
    return [
        Table(f"Segments (rules: {plan['rules']}, world size: {plan['world_size']})", header, segments),
        Table(
            "Sources", ["source", "wanted", "actual", "samples", "passes", "unused shards", "unused samples"], sources
        ),
    ]
