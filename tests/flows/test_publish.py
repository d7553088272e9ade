import json

import pytest
import torch
from prefect import get_client
from prefect_aws import AwsClientParameters, AwsCredentials, S3Bucket

from flows.publish import publish
from tasks.policy.leases import Lease
from tests.checkpoints.trainers import DATA, write
from tests.convert.exports import assert_same_bits, converted, load_export
from tests.store.proxy import proxy_to
from tests.store.samples import make_checkpoint, tree
from tests.support import services
from trainflow.errors import FlowFailed
from trainflow.lifecycle.keys import slug
from trainflow.store import errors
from trainflow.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture
def run(tmp_path, trainflow_cli):
    """Publish `m4-run`, and give each checkpoint's status and reason."""

    def run(url, *flags, status=0):
        done = trainflow_cli("publish", tmp_path / "m4-run", "--to", url, "--json", *flags)
        assert done.returncode == status, done.stderr
        rows = json.loads(done.stdout)["checkpoints"]
        assert all(f"{row['name']}: " in done.stderr for row in rows)
        return [(int(row["name"].removeprefix("opt_step-")), row["status"], row["reason"]) for row in rows]

    return run


def toy_run(project, folder):
    project.configure(checkpoints={"dir": str(folder)})
    project.submit()
    project.await_end()
    return folder


def test_m4_folder_newest_first_and_one_bad_checkpoint_holds_up_no_other(project, run, tmp_path, moto, trainflow_cli):
    folder, url = toy_run(project, tmp_path / "m4-run"), f"s3://{moto.new_bucket()}/runs"
    (folder / "opt_step-3" / "finished-upload-checkpoint").touch()
    (folder / "opt_step-2" / "unwrapped_model" / "model.safetensors").unlink()
    (folder / "opt_step-10").mkdir()
    (folder / "tb_run_1").mkdir()
    (folder / "tb_run_1" / "events").write_text("curve")
    assert run(url, "--require-converted") == [
        (10, "skipped", "not finished saving"),
        (3, "published", "not in the store"),
        (2, "skipped", "it has no converted model yet"),
        (1, "published", "not in the store"),
    ]
    assert [row[1] for row in run(url, status=1)] == ["skipped", "skipped", "failed", "skipped"]
    store = RunStore(f"{url}/m4-run")
    assert sorted(store.published()) == [
        "exports/opt_step-1",
        "exports/opt_step-3",
        "opt_step-1",
        "opt_step-2",
        "opt_step-3",
    ]
    assert "finished-upload-checkpoint" not in store.manifest("opt_step-3").files
    assert store.backend.read("tb_run_1/events") == b"curve"
    assert {row[2] for row in run(url, "--skip-conversion-check")[1:]} == {"already published"}
    assert [row[1] for row in run(url, "--no-convert", "--force")] == ["skipped", *["published"] * 3]

    assert trainflow_cli("restore", store.url, tmp_path / "back").returncode == 0
    assert tree(tmp_path / "back").keys() == tree(folder / "opt_step-3").keys() - {"finished-upload-checkpoint"}
    assert trainflow_cli("verify", store.url, "--deep").returncode == 0
    store.backend.delete("opt_step-1/finished-saving")
    assert trainflow_cli("verify", store.url).returncode == 1


def test_other_content_under_a_published_name_is_refused_unless_forced(run, tmp_path):
    make_checkpoint(tmp_path / "m4-run", 1)
    run(tmp_path / "store", "--no-convert")
    before = tree(tmp_path / "store" / "m4-run" / "opt_step-1")
    changed = make_checkpoint(tmp_path / "m4-run", 1, seed=1)
    [(_, status, reason)] = run(tmp_path / "store", "--no-convert", status=1)
    assert status == "failed" and "--force" in reason and tree(tmp_path / "store" / "m4-run" / "opt_step-1") == before
    run(tmp_path / "store", "--no-convert", "--force")
    assert tree(tmp_path / "store" / "m4-run" / "opt_step-1") == tree(changed.path)


def test_run_that_another_flow_is_uploading_is_left_to_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("flows.publish.FREED_WITHIN", 1)
    make_checkpoint(tmp_path / "m4-run", 1)
    run(tmp_path / "store", "--no-convert")
    make_checkpoint(tmp_path / "m4-run", 2)
    with get_client(sync_client=True) as client:
        theirs = Lease(client, f"upload-checkpoint-{slug(str(tmp_path / 'store' / 'm4-run'))}")
        assert theirs.hold()
        assert [row[1] for row in run(tmp_path / "store", "--no-convert")] == ["busy", "skipped"]
        assert list(RunStore(str(tmp_path / "store" / "m4-run")).published()) == ["opt_step-1"]
        theirs.release()
    assert [row[1] for row in run(tmp_path / "store", "--no-convert")] == ["published", "skipped"]


def test_outage_is_retried_by_prefect_and_denied_access_is_not(tmp_path, minio, monkeypatch):
    monkeypatch.setattr(errors, "FIRST_DELAY", 0.001)
    bucket = minio.new_bucket()
    make_checkpoint(tmp_path, 1)
    with proxy_to(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.fail("denied", "put", "model.bin", times=99)
        with pytest.raises(FlowFailed) as failure:
            publish(tmp_path, f"s3://{bucket}", "run", convert=False)
        assert "denied" in failure.value.summary["checkpoints"][0]["reason"].lower() and len(proxy.faults) <= 2
        proxy.fail("server-error", "put", "model.bin", times=errors.ATTEMPTS + 2)
        assert publish(tmp_path, f"s3://{bucket}", "run", convert=False)["checkpoints"][0]["status"] == "published"
        assert proxy.faults.count("server-error") == errors.ATTEMPTS + 2


def test_conversion_and_upload_run_as_slurm_jobs_with_a_block_whose_secret_is_written_nowhere(
    on_slurm, slurm, minio, trainflow_cli, monkeypatch
):
    keys = {"aws_access_key_id": services.ACCESS_KEY, "aws_secret_access_key": services.SECRET_KEY}
    block = AwsCredentials(**keys, aws_client_parameters=AwsClientParameters(endpoint_url=minio.endpoint))
    block.save(bucket := minio.new_bucket())
    job = {"executor": "slurm", "cpus_per_task": 1}
    on_slurm.script(steps=1)
    on_slurm.configure(store={"url": f"s3://{bucket}", "credentials": bucket, "resources": job})
    on_slurm.configure(checkpoints={"convert": {"dtype": "bf16", "resources": job}})
    with monkeypatch.context() as without_keys:
        without_keys.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
        without_keys.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        done = trainflow_cli("pretrain", on_slurm.config)
    assert done.returncode == 0, done.stderr
    assert on_slurm.published() == ["exports/opt_step-1", "opt_step-1"]
    jobs = sorted(path.parent.name.partition("-opt")[0] for path in on_slurm.run_dir.glob("publishing/*/jobs"))
    assert jobs == ["convert", "upload", "upload-exports"]
    written = b"".join(tree(on_slurm.folder).values()) + (done.stdout + done.stderr).encode()
    assert services.SECRET_KEY.encode() not in written


def test_results_can_live_in_an_s3_block(run, tmp_path, minio, monkeypatch):
    keys = AwsCredentials(aws_client_parameters=AwsClientParameters(endpoint_url=minio.endpoint))
    S3Bucket(bucket_name=(bucket := minio.new_bucket()), credentials=keys).save(bucket)
    monkeypatch.setenv("TRAINFLOW_RESULTS", f"s3-bucket/{bucket}")
    make_checkpoint(tmp_path / "m4-run", 1)
    run(tmp_path / "store", "--no-convert")
    [result] = minio.client().list_objects_v2(Bucket=bucket)["Contents"]
    assert "/upload/v1/" in result["Key"] and not (tmp_path / "m4-run" / ".trainflow" / "results").exists()
    run(tmp_path / "store", "--no-convert")
    assert minio.client().list_objects_v2(Bucket=bucket)["Contents"] == [result]


def test_unknown_weights_fail_until_they_have_a_layout_and_an_empty_folder_does_not(tmp_path, trainflow_cli):
    def publish(*flags):
        return trainflow_cli("publish", tmp_path / "run", "--to", tmp_path / "run/store", "--no-convert", *flags)

    write(tmp_path / "run", {"logs/out.txt": b"starting"})
    assert publish().returncode == 0
    write(tmp_path / "run", {"ckpt_5.pt": DATA})
    done, layout = publish(), '{pattern: "ckpt_{step}.pt", complete: "{name}"}'
    assert done.returncode == 1 and "ckpt_5.pt" in done.stderr and layout in done.stderr
    assert publish("--layout", layout).returncode == 0
    assert (tmp_path / "run/store/run/ckpt_5.pt/ckpt_5.pt").read_bytes() == DATA
    write(tmp_path / "run", {"final.pt": DATA})
    done = publish("--layout", layout, "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["unknown"] == ["final.pt"]
    assert "final.pt. They are not published" in done.stderr


@pytest.mark.parametrize("trainer", ["lightning", "deepspeed"])
def test_own_tags_and_names_with_a_slash_are_converted_stored_and_restored(tmp_path, trainflow_cli, minio, trainer):
    weights, url = {"w": torch.ones(2)}, f"s3://{minio.new_bucket()}"
    if trainer == "lightning":
        names = ["epoch=1-val%2Floss=0.5.ckpt"]
        saves = {"epoch=1-val/loss=0.5.ckpt": {"state_dict": weights, "global_step": 1}}
    else:
        names = ["step_2", "final@3"]
        saves = {
            "step_2/mp_rank_00_model_states.pt": {"module": weights, "global_steps": 2},
            "final/mp_rank_00_model_states.pt": {"module": weights, "global_steps": 3},
        }
    for name, saved in saves.items():
        (tmp_path / "run" / name).parent.mkdir(parents=True)
        torch.save(saved, tmp_path / "run" / name)
    for status in "published", "skipped":
        done = trainflow_cli("publish", tmp_path / "run", "--to", url, "--json")
        rows = {row["name"]: row["status"] for row in json.loads(done.stdout)["checkpoints"]}
        assert rows == dict.fromkeys(names, status), done.stderr
    for name in rows:
        assert trainflow_cli("restore", f"{url}/run/exports/{name}", tmp_path / "exports" / name).returncode == 0
        assert trainflow_cli("restore", f"{url}/run/{name}", tmp_path / name).returncode == 0
        assert_same_bits(load_export(tmp_path / "exports" / name), weights)
        assert_same_bits(converted(tmp_path / name, tmp_path / "again"), weights)
