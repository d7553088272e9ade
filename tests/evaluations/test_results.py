import csv
import io
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project import evaluation
from trainflow.config.checkpoints import Best
from trainflow.evaluations.metrics import MOST_METRICS, BadMetrics, read_metrics
from trainflow.evaluations.scores import CheckpointId, Score, as_csv, best_of

EARLIER, LATER = "2026-01-01T09-00-00.000000", "2026-01-01T10-00-00.000000"


def read(folder, files, **options):
    """The metrics and the warnings."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    warnings = []
    return read_metrics(folder, {}, warnings.append, **options), warnings


def harness_03(task, acc, shots=0):
    config = {"model": "hf", "num_fewshot": shots, "batch_size": "8", "limit": None, "bootstrap_iters": 100000}
    return {"results": {task: {"acc": acc}}, "versions": {task: 1}, "config": config}


def harness_04(task, acc, shots=0):
    return {
        "results": {task: {"alias": task, "acc,none": acc, "acc_stderr,none": "N/A"}},
        "configs": {task: {"num_fewshot": shots, "metadata": {"version": 1.0}}},
        "versions": {task: 1.0},
        "n-shot": {task: shots},
        "n-samples": {task: {"original": 100, "effective": 100}},
        "config": {"batch_size": 8, "random_seed": 0},
        "date": 1767225600.5,
        "total_evaluation_time_seconds": "12.5",
    }


def harness_with_counts(task, acc, shots=0):
    document = harness_04(task, acc, shots)
    document["results"][task] |= {"name": "7", "samples": 100, "sample_len": 100, "sample_count": {"acc,none": 100}}
    return document


SHAPES = pytest.mark.parametrize("shape", [harness_03, harness_04, harness_with_counts])


@SHAPES
@pytest.mark.parametrize(
    "names",
    [
        (f"model/results_{EARLIER}.json", f"model/results_{LATER}.json"),
        ("a/results.json", "b/results.json"),
        ("a.json", "b.json"),
        (f"a_{EARLIER}.json", f"b_{LATER}.json"),
        ("metrics.json", "b.json"),
    ],
)
def test_files_of_the_harness_are_merged_without_their_settings(tmp_path, shape, names):
    files = {names[0]: shape("a", 0.1), names[1]: shape("b", 0.2), "a_write_out_info.json": [{"doc_id": 0}]}
    assert read(tmp_path, files) == ({"a/acc": 0.1, "b/acc": 0.2}, [])


def test_group_is_read_once(tmp_path):
    document = harness_04("part", 0.1) | {"groups": {"all": {"acc,none": 0.3}}, "group_subtasks": {"all": ["part"]}}
    document["results"] |= {"all": {"acc,none": 0.3, "alias": "all"}, "heading": {" ": " ", "alias": " - heading"}}
    assert read(tmp_path, {"results.json": document}) == ({"part/acc": 0.1, "all/acc": 0.3}, [])


def test_results_that_a_script_copied_from_the_harness_lose_their_settings_too(tmp_path):
    assert read(tmp_path, {"metrics.json": harness_with_counts("a", 0.1)["results"]}) == ({"a/acc": 0.1}, [])


def test_own_file_that_looks_a_little_like_the_harness_keeps_every_number(tmp_path):
    own = {"results": {"qa": {"f1": 0.5, "samples": 9}}, "versions": {"torch": "2.5.1"}, "loss": 2}
    assert read(tmp_path, {"metrics.json": own})[0] == {"results/qa/f1": 0.5, "results/qa/samples": 9, "loss": 2}


@pytest.mark.parametrize("predictions", [1, 200])
def test_own_metrics_are_merged_with_the_harness_and_other_results_are_named(tmp_path, predictions):
    files = {f"predictions/{n}.json": {"score": n} for n in range(predictions)}
    files |= {"metrics.json": {"loss": 2}, f"m/results_{LATER}.json": harness_04("a", 0.1)}
    metrics, (warning,) = read(tmp_path, files | {"results.json": {"f1": 1}, "qa/metrics.json": {"f1": 1}})
    assert metrics == {"loss": 2, "a/acc": 0.1}
    assert warning.startswith("Left out: qa/metrics.json and 1 more.")


def test_settings_alone_are_no_results(tmp_path):
    with pytest.raises(BadMetrics, match=r"wrote no metrics\.json"):
        read(tmp_path, {"args.json": {"config": {"batch_size": 8}}})


def test_newest_value_of_a_repeated_task_counts_and_the_other_is_named(tmp_path):
    files = {f"m/results_{EARLIER}.json": harness_04("a", 0.1), f"m/results_{LATER}.json": harness_04("a", 0.2)}
    assert read(tmp_path, files) == (
        {"a/acc": 0.2},
        [f"a/acc is 0.2, from m/results_{LATER}.json. The 0.1 in m/results_{EARLIER}.json is left out."],
    )


@pytest.mark.parametrize("value", [0.1, math.nan])
def test_value_that_is_only_repeated_is_no_conflict(tmp_path, value):
    metrics, warnings = read(tmp_path, {f"m/results_{time}.json": harness_04("a", value) for time in (EARLIER, LATER)})
    assert (list(metrics), warnings) == (["a/acc"], [])


@SHAPES
def test_one_task_with_two_numbers_of_shots_keeps_both(tmp_path, shape):
    files = {f"m/results_{EARLIER}.json": shape("a", 0.1, 0), f"m/results_{LATER}.json": shape("a", 0.2, 5)}
    metrics, (warning,) = read(tmp_path, files)
    assert metrics == {"a/acc": 0.2, "a/acc,0-shot": 0.1, "a/acc,5-shot": 0.2}
    assert warning.endswith("is kept as a/acc,0-shot.")


def test_values_told_apart_by_their_folders_have_the_same_names_at_each_checkpoint(tmp_path):
    for step, time in enumerate([EARLIER, LATER]):
        files = {f"{kind}/step-{step}/results_{time}.json": harness_04("a", n) for n, kind in enumerate(["en", "fr"])}
        assert read(tmp_path / str(step), files)[0] == {"a/acc": 1, "a/acc,en/results": 0, "a/acc,fr/results": 1}


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('{"a/b": 1, "a": {"b": 2}}', "has a/b twice. It is 2.0, and the 1.0 is left out"),
        ('{"a/b": 1, "a/b": 2}', "has a/b twice"),
        *(
            (f'{{"a/b": 2, "c": "{text}"}}', "c is left out, since it is the text")
            for text in ("71%", "0,5", "tensor(1.)")
        ),
    ],
)
def test_number_that_is_left_out_is_named(tmp_path, text, warning):
    metrics, (said,) = read(tmp_path, {"metrics.json": text})
    assert metrics == {"a/b": 2} and warning in said


def test_file_that_was_cut_off_is_named_and_fails_the_evaluation_only_as_the_newest(tmp_path):
    whole = harness_04("a", 0.1)
    files = {f"results_{EARLIER}.json": json.dumps(whole)[:50], f"results_{LATER}.json": whole}
    metrics, (warning,) = read(tmp_path, files)
    assert metrics == {"a/acc": 0.1} and f"results_{EARLIER}.json cannot be read" in warning
    with pytest.raises(BadMetrics, match=f"results_{LATER}.json cannot be read"):
        read(tmp_path, {f"results_{EARLIER}.json": whole, f"results_{LATER}.json": ""})


def test_best_that_names_an_old_harness_score_by_its_whole_path_still_finds_it(tmp_path):
    score = Score("r", "e", CheckpointId("s", 1), "done", read(tmp_path, {"results.json": harness_03("a", 0.1)})[0])
    assert best_of([score], Best(metric="e/results/a/acc", mode="max")) == score.checkpoint


def test_metrics_are_counted_over_all_files(tmp_path):
    assert len(read(tmp_path, {"results_a.json": dict.fromkeys(range(MOST_METRICS), 1)})[0]) == MOST_METRICS
    with pytest.raises(BadMetrics, match=r"results_a\.json brings the evaluation to over 100,000 metrics"):
        read(tmp_path, {"results_b.json": {"one more": 1}})


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dict.fromkeys(range(500_000), 1), "over 100,000 metrics"),
        (lambda: "{" + '"a": "text",' * 1_000_001, "over 1,000,000 names"),
        (lambda: nested(101), "nested over 100 deep"),
        (lambda: nested(100_000), "nested over 100 deep"),
        (lambda: {"a" * 1001: 1}, "over 1,000 characters"),
        (lambda: " " * (64 * 2**20 + 1), "over 64 MiB"),
    ],
    ids=["count", "names", "deep", "deeper than Python", "name", "size"],
)
def test_file_over_a_limit_is_refused_with_that_limit(tmp_path, make, message):
    with pytest.raises(BadMetrics, match=rf"metrics\.json .*{message}"):
        read(tmp_path, {"metrics.json": make()})


def test_scores_from_before_the_limits_are_read_whole(tmp_path):
    files = {"metrics.json": dict.fromkeys(range(MOST_METRICS), 1) | {"b" * 1001: 1, "a": json.loads(nested(200))}}
    assert len(read(tmp_path, files, most=None)[0]) == MOST_METRICS + 2


def test_commands_tell_what_was_left_out_and_fail_over_the_limit(prefect_server, project, trainflow_cli, tmp_path):
    def writes(name, text):
        (tmp_path / name).write_text(text)
        return evaluation(name, command=["cp", str(tmp_path / name), "{output_dir}/metrics.json"])

    project.submit()
    project.await_end()
    many = json.dumps(dict.fromkeys(range(MOST_METRICS + 1), 1))
    project.configure(evaluations=[writes("few", '{"=1+1": -2, "[/acc]": "71%"}'), writes("many", many)])
    done = trainflow_cli("evaluate", project.config, "--json")
    few, many = json.loads(done.stdout)["scores"]
    assert done.returncode == 1 and "over 100,000 metrics" in many["problem"]
    assert few["metrics"] == {"=1+1": -2} and "[/acc] is left out" in few["warnings"][0]
    assert "[/acc] is left out" in trainflow_cli("status", project.config, "--csv", tmp_path / "s.csv").stderr
    assert (tmp_path / "s.csv").read_text().endswith(",few,'=1+1,-2.0\n")


def cells(name, delimiter=","):
    text = as_csv([Score(name, name, CheckpointId(name, 1), "done", {name: -1.5})])
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))[1:]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1", '=HYPERLINK("a","b")'])
def test_name_that_a_spreadsheet_would_run_stays_text_and_a_negative_value_a_number(name):
    assert cells(name) == [[f"'{name}", f"'{name}", "1", f"'{name}", f"'{name}", "-1.5"]]


@pytest.mark.parametrize("name", ["loss", "a-b", "pass@1", "a/exact_match,strict-match", "lr=3"])
def test_other_names_go_into_the_csv_unchanged(name):
    assert cells(name) == [[name, name, "1", name, name, "-1.5"]]


@given(st.text(' ",;\t\r\n=a', min_size=1), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whichever_delimiter_a_spreadsheet_takes(name, delimiter):
    assert len(cells(name)) == 1
    assert not any(cell.lstrip().startswith("=") for row in cells(name, delimiter) for cell in row)


KEYS = st.sampled_from(["results", "configs", "versions", "config", "n-shot", "num_fewshot", "alias", "a", "a,none"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS | st.just("\ud800"), inner, max_size=4),
    max_leaves=8,
)
FILES = st.sampled_from(["metrics.json", "results.json", "a.json", f"m/results_{LATER}.json"])
CONTENTS = st.builds(
    lambda start, changes, end: json.dumps(start | changes)[:end],
    st.sampled_from([{}, harness_03("a", 0.1, 5), harness_04("a", 0.2)]),
    st.dictionaries(KEYS, JSON, max_size=3),
    st.sampled_from([None, None, None, 30]),
)


@given(st.dictionaries(FILES, CONTENTS, min_size=1))
def test_any_files_give_printable_numbers_or_a_refusal(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("output")
    try:
        metrics, warnings = read(folder, files)
    except BadMetrics as error:
        assert str(folder) in str(error)
    else:
        assert metrics and all(type(value) is float for value in metrics.values())
        assert "".join([*metrics, *warnings, "."]).encode()
