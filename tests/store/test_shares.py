"""Which node moves which bytes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.store_jobs import sized_for
from trainflow.config.resources import Resources
from trainflow.store.content import MIB, cut
from trainflow.store.shares import FilePiece, nodes_worth, pieces_of, share_out


def pieces(sizes, part_size=10):
    return [FilePiece(name, 0, size, part_size) for name, size in sizes.items()]


@pytest.mark.parametrize(
    ("sizes", "nodes", "expected"),
    [
        ({}, 2, ["", ""]),
        ({"a": 5, "b": 95}, 1, ["b0-95 a0-5"]),
        ({"a": 80}, 4, ["a0-20", "a20-40", "a40-60", "a60-80"]),
        ({"a": 75}, 2, ["a0-40", "a40-75"]),
        ({"a": 40, "b": 40}, 2, ["a0-40", "b0-40"]),
        ({"a": 20, "b": 20, "c": 20}, 2, ["a0-20 b0-10", "c0-20 b10-20"]),
        ({"a": 10, "b": 30}, 2, ["a0-10 b0-10", "b10-30"]),
        ({"a": 9, "b": 5, "c": 4}, 2, ["a0-9", "b0-5 c0-4"]),
        ({"a": 0, "b": 0}, 2, ["a0-0", "b0-0"]),
        ({"a": 20}, 4, ["", "a0-10", "", "a10-20"]),
    ],
)
def test_files_are_shared_out_by_bytes_and_cut_only_where_a_node_is_full(sizes, nodes, expected):
    shares = share_out(pieces(sizes), nodes)
    assert [" ".join(f"{one.file}{one.start}-{one.start + one.size}" for one in share) for share in shares] == expected


def test_file_that_is_not_to_be_divided_stays_whole():
    large, small = FilePiece.whole("large", 1000), FilePiece.whole("small", 20)
    assert share_out([small, large], 3) == [[large], [small], []]


@given(st.lists(st.integers(0, 500), max_size=30), st.integers(1, 9))
def test_each_part_goes_to_one_node_and_none_has_over_a_part_more_than_its_due(sizes, nodes):
    files = {str(number): size for number, size in enumerate(sizes)}
    shares = share_out(pieces(files), nodes)
    dealt = sorted((piece.file, part) for share in shares for piece in share for part in piece.parts())
    assert dealt == sorted((name, part) for name, size in files.items() for part in cut(size, 10))
    assert max(sum(piece.size for piece in share) for share in shares) <= sum(sizes) / nodes + 10


def test_parts_that_are_left_keep_their_numbers():
    left = [part for part in cut(55, 10) if part.number not in (1, 4)]
    assert pieces_of("a", left, 10) == [FilePiece("a", 10, 20, 10), FilePiece("a", 40, 15, 10)]
    assert [part for piece in pieces_of("a", left, 10) for part in piece.parts()] == left


@pytest.mark.parametrize(
    ("mib", "most", "nodes"), [(0, 4, 1), (31, 4, 1), (32, 4, 2), (192, 4, 4), (2048, 64, 11), (2**20, 64, 64)]
)
def test_few_bytes_get_few_nodes(mib, most, nodes):
    assert nodes_worth(mib * MIB, most) == nodes


@pytest.mark.parametrize(
    ("resources", "mibs", "divisible", "nodes"),
    [
        ({"nodes": 4}, [1, 1], True, 1),
        ({"nodes": 4}, [999, 999], True, 4),
        ({"nodes": 4}, [999, 999], False, 2),
        ({"nodes": 2, "nodelist": "a,b"}, [1], True, 2),
        ({"nodes": 2, "gpus": 2}, [1], True, 2),
        ({}, [999], True, None),
    ],
)
def test_job_asks_for_no_more_nodes_than_it_can_use(resources, mibs, divisible, nodes):
    assert sized_for(Resources(**resources), [mib * MIB for mib in mibs], divisible=divisible).nodes == nodes
