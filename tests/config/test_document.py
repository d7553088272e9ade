import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainflow.config import document
from trainflow.config.document import Value, apply_override, dump_document, parse_document, read_document
from trainflow.errors import InputError


def read(folder, content, name="e.yaml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_document(folder / name).plain()


def test_file_of_20_mb_is_refused_by_its_size(tmp_path):
    with pytest.raises(InputError, match=r"e\.yaml is over 4 MiB"):
        read(tmp_path, "- 1\n" * 5_000_000)


@pytest.mark.parametrize("item", ["1", "*a"])
def test_too_many_values_are_refused_before_the_rest_is_parsed(tmp_path, monkeypatch, item):
    monkeypatch.setattr(document, "MOST_VALUES", 100)
    assert len(read(tmp_path, "- &a 1\n" + f"- {item}\n" * 98)) == 99
    with pytest.raises(InputError, match=r"e\.yaml:100: over 100 values"):
        read(tmp_path, "- &a 1\n" + f"- {item}\n" * 200 + "\tnot YAML")


def doubled(first, form):
    return f"- &a0 {first}\n" + "".join(f"- &a{n + 1} {form % (n, n)}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubled("[]", "[*a%d, *a%d]"), "aliases expand to more than"),
        (doubled("{a: 1}", "{<<: [*a%d, *a%d]}"), "aliases expand to more than"),
        (f"- &a {'x' * 10_000}\n" + "- *a\n" * 500, "aliases expand to more than .* 4 MiB of text"),
        ("&a [*a]", "an alias holds itself"),
        ("&a {<<: *a}", "an alias holds itself"),
        ("[" * 102 + "]" * 102, "nested over 100 deep"),
        ("- " * 100_000, "nested over 100 deep"),
        ('"\\UFFFFFFFF"', "not valid YAML"),
    ],
    ids=range(8),
)
def test_small_file_that_stands_for_too_much_is_refused_with_its_line(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(document, "MOST_VALUES", 2000)
    with pytest.raises(InputError, match=rf"e\.yaml:\d+: .*{message}"):
        read(tmp_path, text)


def test_key_with_too_many_parts_is_refused():
    with pytest.raises(InputError, match="over 100 parts"):
        apply_override(Value({}, "e.yaml"), "a." * 2000 + "a=1")


def test_no_limit_locks_a_run_out_of_its_own_config(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "LARGEST", 100)
    monkeypatch.setattr(document, "MOST_VALUES", 10)
    text = dump_document(content := list(range(100)))
    with pytest.raises(InputError):
        read(tmp_path, text, "config.yaml")
    (tmp_path / "run.json").touch()
    assert read(tmp_path, text, "config.yaml") == parse_document(text, "run.json").plain() == content


PIECES = [*"[]{},:?-|>'\"#%\t\n\r \xa0\ufeff\0\\", ": ", "- ", "\n  ", "&a ", "*a ", "<<: ", "---\n", "a", "1", "1e999"]
PIECES += ["!!float ", "!!int ", "!!set ", "! ", "!<%ff> ", "%YAML ", '"\\ud800"', '"\\U', "9" * 400, "true", "1_000"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.binary(max_size=8))
def test_any_text_gives_values_or_a_refusal_that_names_the_file(tmp_path_factory, text):
    try:
        read(tmp_path_factory.getbasetemp(), text)
    except InputError as error:
        assert "e.yaml" in str(error)


TEXTS = st.text() | st.sampled_from(["1e3", "010", "null", "~", "<<", "no", "1_000", "12:00", ".5", "1", "\x85"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS


@given(
    st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.integers(), inner), max_leaves=8)
)
def test_what_is_dumped_is_read_back_the_same(content):
    assert parse_document(dump_document(content), "run.json").plain() == content
