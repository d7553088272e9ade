"""Looking for unknown weights beside a trainer that is saving."""

import itertools

import pytest

from trainflow.checkpoints import Scanner, unknown


def saving(folder):
    """Two saves in M4's layout, a write at a time."""
    for step in 1, 2:
        (model := folder / f"opt_step-{step}" / "unwrapped_model").mkdir(parents=True)
        yield (model / "model.safetensors").write_bytes(b"weights")
        yield (model.parent / "finished-saving").touch()


@pytest.mark.parametrize("has_a_stray", [False, True])
def test_save_is_no_unknown_weights_whenever_it_is_written(tmp_path, monkeypatch, has_a_stray):
    due, writes = [], iter(())

    def after_the_next_writes(look):
        def looking(*arguments):
            list(itertools.islice(writes, due.pop(0) if due else 0))
            return look(*arguments)

        return looking

    monkeypatch.setattr(Scanner, "candidates", after_the_next_writes(Scanner.candidates))
    monkeypatch.setattr(unknown, "search", after_the_next_writes(unknown.search))
    for number, looks in enumerate(itertools.combinations_with_replacement(range(7), 4)):
        (folder := tmp_path / str(number)).mkdir()
        strays = [folder / "net.pt"] * has_a_stray
        for stray in strays:
            stray.write_bytes(b"weights")
        due, writes = [looks.count(look) for look in range(7)], saving(folder)
        found = unknown.unknown_weights(Scanner(folder))
        assert (found.files if found else []) == strays, looks
