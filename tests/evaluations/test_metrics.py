import json
import math

import pytest

from trainflow.config.checkpoints import Best
from trainflow.evaluations.metrics import BadMetrics, headline, read_metrics
from trainflow.evaluations.plot import plot_scores
from trainflow.evaluations.scores import CheckpointId, Score, as_csv, best_of


def read(tmp_path, text, name="metrics.json"):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(text.encode())
    return read_metrics(tmp_path, {})


def test_flat_and_nested_numbers_are_read_and_the_rest_is_passed_over(tmp_path):
    text = '\ufeff{"loss": 2, "qa": {"f1": "0.50", "by": {"en": 1e-3}}, "model": "x", "ok": true, "all": [1]}'
    assert read(tmp_path, text) == {"loss": 2, "qa/f1": 0.5, "qa/by/en": 0.001}


def test_newest_results_file_of_the_lm_evaluation_harness(tmp_path):
    def results(acc):
        task = {"alias": "t", "acc,none": acc, "acc_stderr,none": "N/A", "exact_match,strict-match": 0.25}
        return json.dumps({"results": {"t": task}, "configs": {"t": {"num_fewshot": 5}}, "date": 1.5})

    read(tmp_path, results(0.1), "my__model/results_2026-01-01T10-00-00.json")
    metrics = read(tmp_path, results(0.5), "my__model/results_2026-01-02T09-00-00.json")
    assert metrics == {"t/acc": 0.5, "t/exact_match,strict-match": 0.25}


@pytest.mark.parametrize("text", ["", "{", "[1]", "3", "{}", '{"a": "text"}', "[" * 100_000])
def test_malformed_metrics_are_an_error_that_names_the_file(tmp_path, text):
    with pytest.raises(BadMetrics, match=r"metrics\.json"):
        read(tmp_path, text)


@pytest.mark.parametrize(("mode", "step"), [("min", 3), ("max", 2)])
def test_nan_is_shown_plotted_and_never_the_best(tmp_path, mode, step):
    values = [read(tmp_path, f'{{"m": {text}}}')["m"] for text in ("NaN", "5", "1", "null", '"nan"', "1")]
    scores = [Score("r", "e", CheckpointId(f"s{n}", n), "done", {"m": value}) for n, value in enumerate(values, 1)]
    scores.append(
        Score("r", "e", CheckpointId("other", 9, "/elsewhere"), "done", {"m": -math.inf if mode == "min" else 9})
    )
    best = Best(metric="e/m", mode=mode)
    assert best_of(scores, best).step == step and best_of(scores[:1], best) is None
    assert as_csv(scores).splitlines()[1] == "r,s1,1,e,m,NaN"
    assert json.dumps(scores[0].to_json(), allow_nan=False) and plot_scores(scores).startswith(b"\x89PNG")


def test_every_evaluation_gets_a_column_before_any_gets_many():
    assert headline(["a/1", "a/1_stderr", "a/2", "a/3", "b/1"], most=3) == ["a/1", "a/2", "b/1"]
