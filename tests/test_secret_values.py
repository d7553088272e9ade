import time

import pytest

from tests.support.known_secrets import no_known_secrets  # noqa: F401
from trainflow.secret_rules import is_secret
from trainflow.secret_values import hidden, known, markers_in, masked_text, remember, separated

KEY = "0a1b2c3d4e5f60718293a4b5c6d7e8f901234567"
HF = "hf_" + "aB3" * 12


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HUGGINGFACE_TOKEN", "abc"),
        ("WANDB_KEY", KEY),
        ("wandb_key", "local-key"),
        ("DB_PASS", "postgres"),
        ("Db_Pass", "12345678"),
        ("DB_PASS", "pa$$ word"),
        ("NEPTUNE_TOKEN", "eyJhcGkiOiJ4In0="),
        ("MYSQL_PWD", "hunter2"),
        ("VENDOR_KEY", KEY),
        ("VENDOR_KEY", "123e4567-e89b-12d3-a456-42661a1740b0"),
        ("GITHUB_PAT", KEY),
        ("DATABASE_URL", "postgres://ann:pw@db/x"),
        ("ANYTHING", HF),
        ("AWS_SECRET_ACCESS_KEY", "/" + "aB3" * 13),
    ],
)
def test_secret_variable(name, value):
    assert hidden({"env": {name: value}}) == {"env": {name: f"<secret:{name}>"}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EOS_TOKEN", "endoftext"),
        ("IMAGE_TOKEN", "<|image|>"),
        ("SORT_KEY", "loss"),
        ("TEXT_KEY", "content"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("HF_TOKEN_PATH", "token"),
        ("DB_PASSWORD_FILE", "pw.txt"),
        ("MAX_TOKEN", "4096"),
        ("MAX_TOKEN", "1000000"),
        ("USE_AUTH_TOKEN", "True"),
        ("WANDB_KEY", "{run_dir}/key"),
        ("WANDB_KEY", ""),
        ("FORWARD_PASS", "fused"),
        ("EVAL_PASS", "validation"),
        ("FILE_PAT", "train_*.parquet"),
        ("VARIANT_KEY", "llama3_8b_seq4k"),
        ("VARIANT_KEY", "Qwen3-30B-A3B"),
        ("STORAGE_KEY", "datasets/c4/en-2024"),
        ("SECRET_BACKEND", "pytorch"),
        ("IMAGE", "docker://ubuntu:noble-20240801@sha256:0a1b"),
        ("PWD", "/home/ann"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/ann/a.json"),
        ("REMOTE", "ssh://git@host:22/x"),
    ],
)
def test_ordinary_variable(name, value):
    assert not is_secret(name, value) and not markers_in(hidden({"env": {name: value}}))


@pytest.mark.parametrize(
    ("tree", "shown"),
    [
        ({"wandb_key": KEY}, {"wandb_key": "<secret:WANDB_KEY>"}),
        ({"wandb": {"key": "local-key"}}, {"wandb": {"key": "<secret:WANDB_KEY>"}}),
        ({"db": {"password": "db", "user": "db"}}, {"db": {"password": "<secret:DB_PASSWORD>", "user": "db"}}),
        ({"data": "https://ann:pw@host/{0..9}.tar"}, {"data": "https://ann:<secret:DATA_PASSWORD>@host/{0..9}.tar"}),
        (["--hf-token=a;b(c)1"], ["--hf-token=<secret:HF_TOKEN>"]),
        (["--hf-token", "abc123", "x"], ["--hf-token", "<secret:HF_TOKEN>", "x"]),
        (["+wandb.api_key=abc123"], ["+wandb.api_key=<secret:API_KEY>"]),
        (["sh", "-c", "a --hf-token abc123 b"], ["sh", "-c", "a --hf-token <secret:HF_TOKEN> b"]),
        (["export WANDB_KEY='a b' A=1; ls"], ["export WANDB_KEY='<secret:WANDB_KEY>' A=1; ls"]),
        (["export DB_PASS=${DB_PASS:-abc}"], ["export DB_PASS=${DB_PASS:-<secret:DB_PASS>}"]),
        ([f'curl -H "Authorization: Bearer {KEY}"'], ['curl -H "Authorization: Bearer <secret:BEARER_TOKEN>"']),
        ([f"git clone https://{KEY}@host/x"], ["git clone https://<secret:URL_TOKEN>@host/x"]),
        (["docker login -u ann -p hunter22 host"], ["docker login -u ann -p <secret:LOGIN_PASSWORD> host"]),
        ({"hf_key": "model.layers.0.q_proj.weight", "s3_key": f"tok/{KEY}"},) * 2,
        ([f"wandb login {KEY}"], ["wandb login <secret:WANDB_API_KEY>"]),
        (["--export=ALL,DB_PASS=abc,A=1"], ["--export=ALL,DB_PASS=<secret:DB_PASS>,A=1"]),
        ("env:\n  DB_PASS: abc\n  USER: abc\n", "env:\n  DB_PASS: <secret:DB_PASS>\n  USER: abc\n"),
        ('trainer.env.DB_PASS: "a" -> "b"', 'trainer.env.DB_PASS: "<secret:DB_PASS>" -> "<secret:DB_PASS_2>"'),
    ],
)
def test_plain_cases_elsewhere(tree, shown):
    assert hidden(tree) == shown == hidden(shown)


def test_ordinary_settings_stay():
    params = {"key": "state_dict", "wandb_key": "train/loss", "pad_token": "[PAD]", "first_pass": "greedy", 1: 2.0}
    params |= {"api_key_env": "OPENAI_API_KEY", "hf_token": "${oc.env:HF_TOKEN}", "model": "sk-learn-baseline/run-2024"}
    params |= {"checkpoint_key": "llama3b-2e4lr-8gpus", "prompt": "Your password: say it twice", "secret_word": "cat"}
    command = ["--use-auth-token", "--token", "word", "--hf-token", "--lr=1", "--max-tokens=4096", "--sort-key=loss"]
    setup = ["export WANDB_KEY=$(cat ~/key)", 'export HF_TOKEN="$MINE"', "export DB_PASS=`pass db`", "module load a"]
    tree = {"params": params, "command": command, "setup": setup}
    assert hidden(tree) == tree


def test_weak_value_goes_only_where_it_is_named(monkeypatch):
    monkeypatch.setenv("DB_PASS", "postgres")
    tree = {"dir": "/data/postgres/a", "engine": "postgres", "code": 'connect("postgres", db_pass="postgres")'}
    assert hidden(tree) == tree | {"code": 'connect("postgres", db_pass="<secret:DB_PASS>")'}
    assert masked_text("it is postgres") == "it is <secret:DB_PASS>"


def test_strong_value_goes_everywhere():
    tree = {"note": f"see {KEY}!", "env": {"WANDB_KEY": KEY}}
    assert hidden(tree) == {"note": "see <secret:WANDB_KEY>!", "env": {"WANDB_KEY": "<secret:WANDB_KEY>"}}


def test_two_values_of_one_name_are_told_apart(monkeypatch):
    shown, values = separated([{"env": {"DB_PASS": value}} for value in ("one", "two", "one")])
    assert values == {"DB_PASS": "one", "DB_PASS_2": "two"} and markers_in(shown) == values.keys()
    remember(values.items())
    monkeypatch.setenv("DB_PASS", "three")
    assert {"one", "two", "three"} <= set(known().values())


@pytest.mark.parametrize("unit", ["a", "a=", "--a ", "://a:", "sk-", "KEY=a,", " ", "a: "])
def test_long_text_takes_no_long_time(unit):
    began = time.process_time()
    hidden({"key": unit * 20_000, "env": {"A_KEY": unit * 20_000}})
    assert time.process_time() - began < 10
