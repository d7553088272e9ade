"""Bash is the reference: a script and its experiment file must start the same program, with the same arguments."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trainflow.config import load_experiment
from trainflow.errors import InputError
from trainflow.jobs.slurm_request import resource_flags
from trainflow.placeholders import fill
from trainflow.sbatch import Fate, write_experiment

SCRIPTS = Path(__file__).with_name("scripts")
SECRET = "s3cr3t-Value99"


@pytest.fixture
def bring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    def bring(text):
        (tmp_path / "job.sh").write_text(text)
        written = write_experiment(tmp_path / "job.sh")
        return load_experiment(written.path), written

    return bring


def lines_of(written, fate):
    return sorted({note.line for note in written.notes if note.fate is fate})


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("titan", "nodes=4 ntasks-per-node=1 gpus-per-node=8 cpus-per-task=96 partition=train"),
        (
            "accelerate",
            "nodes=2 ntasks-per-node=1 gpus-per-node=a100:4 gres=nvme:100 cpus-per-task=16 mem=64000M time=2160 "
            "exclusive mail-type=END,FAIL",
        ),
        ("megatron", "nodes=2 ntasks-per-node=8 gpus-per-node=8 time=240 account=lab"),
        ("nano", "nodes=1 ntasks-per-node=1 gpus-per-node=4 cpus-per-task=16 mem-per-cpu=2G time=90 partition=gpu"),
        ("lightning", "nodes=2 ntasks-per-node=8 gpus-per-node=8 mem=0G time=120"),
    ],
)
def test_scripts_in_the_manner_of_known_trainers_ask_for_what_they_did(
    tmp_path, trainflow_cli, fake_command, name, asked
):
    fake_command("sbatch", "exit 1")
    text = (SCRIPTS / f"{name}.sbatch").read_text()
    (tmp_path / "job.sh").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for script in "train.py", "main.py":
        (tmp_path / script).touch()
    assert trainflow_cli("init", "--from-sbatch", tmp_path / "job.sh").returncode == 0
    done = trainflow_cli("pretrain", tmp_path / "experiment.yaml", "--dry-run", "--json")
    assert done.returncode == 0, done.stderr
    flags = re.findall(r"^#SBATCH --(\S+)", json.loads(done.stdout)["scripts"][0], re.MULTILINE)
    ours = re.compile("chdir|export|job-name|open-mode|output|requeue|signal")
    assert {flag for flag in flags if not ours.match(flag)} == set(asked.split())


@pytest.mark.parametrize(
    ("directives", "start", "asked"),
    [
        ("-N2 -n8 -c 3", "srun", "nodes=2 ntasks-per-node=4 cpus-per-task=3"),
        ("-N 2 --ntasks-per-node=4 -c 2", "srun -n $SLURM_NNODES", "nodes=2 ntasks-per-node=1 cpus-per-task=8"),
        ("-N 2 --gpus=h100:8", "srun --ntasks-per-node 4", "nodes=2 ntasks-per-node=4 gpus-per-node=h100:4"),
        ("-n 12 --gpus-per-task=1", "srun", "ntasks=12 gpus-per-task=1"),
        ("-N 1 -n 4 --gpus-per-task=1", "srun", "nodes=1 ntasks-per-node=4 gpus-per-task=1"),
        ("--gres gpu -t 1:30", "", "nodes=1 ntasks-per-node=1 gpus-per-node=1 time=2"),
        ("-N 1 -n 2 -G 2 --cpus-per-gpu=5", "", "nodes=1 ntasks-per-node=1 gpus-per-node=2 cpus-per-task=10"),
        ("--comment='a # b' --nice # -N 4", "srun -lu", "nodes=1 ntasks-per-node=1 comment=a_#_b nice=True"),
        ("", "srun -p big -N 2 --gres=gpu:2", "nodes=2 ntasks-per-node=1 gpus-per-node=2 partition=big"),
    ],
)
def test_flags(bring, directives, start, asked):
    experiment, written = bring(f"#SBATCH {directives}\n{start} python train.py")
    flags = {f"{name}={value}".replace(" ", "_") for name, value in resource_flags(experiment.resources).items()}
    assert flags == {"export=ALL", *asked.split()} and written.is_whole
    assert experiment.trainer.command == ("python", "train.py")


@pytest.mark.parametrize(
    "text",
    [
        r"""A="x  y"; B='$A'; srun python $A "$A" $B a\ b "" '' "\$A \" \n" $EMPTY""" + '"$EMPTY" a#b # c',
        "A=a; B=b; C=$A/$B/c.$A.log; A=z; srun python $C ${A}_$B --x=$((2 * (3 + 4) / 3)) $((1 << 3)) $((010))",
        'A=$SITE/x; SITE=other; B="1 $A"; B+=" 2"; srun python $A "$B" ${B%2} ${UNSET:-a b} ${#B} ~/x x=~/y --x=~/z',
        'L=(a "b c"  # d\n $SITE); M=(1 "$SITE"); M+=(2); E=(); python "${L[@]}" ${M[@]} "${M[*]}" ${M[2]} "${E[@]}"',
        "rank=$(echo 5); python ${rank}x a{1,2} {01..03} '{a,b}' t*.py 't*.py' $'a\\tb' \\\n  --last",
        'C="python \'a b\' \\$SLURM_PROCID $SLURM_NNODES"; srun bash -c "$C | tee log"',
        "export SEEN=1; HIDDEN=2; srun bash -c 'python $SEEN $HIDDEN'",
        "export SEEN=1; srun bash -c 'cd . && python $SEEN \"$(echo a b)\"'",
        "C=\"python --a 'b c' $SITE\"; eval $C",
        "X=1; srun bash <<EOF\npython $X \\$SLURM_PROCID\nEOF",
        "X=1; f() { X=2; }; X=3; f; if true; then Y=4; else Y=5; fi; srun python $X $Y",
        "export SEEN=1; SEEN=2$SEEN; true && srun python",
        "[[ -z $A || ( 1 < 3 && a =~ ^(a|b)$ ) ]] && I=1; L=(a b c); J=2; timeout 1h srun python ${L[$I]} ${L[J]}",
        'srun bash -c "python --is_host=\\$(((SLURM_PROCID)) && echo 0 || echo 1)"',
        'export SEEN="--a=1 --b=2"; export SEEN="$SEEN --c=3"; srun python',
        'export SEEN="--a 1 --b 2"; B=$SEEN; srun python $SEEN',
        "export SEEN=1; SITE=${SITE} SEEN=2; python",
        'shift; A=1 && shift 2; shift || true; python a "${@:1}" "${@:2:3}" "${*:2}" ${@:2}',
        "set -a; SEEN=3; set +a; python",
        "SEEN=$(echo a b) srun python",
        "export SEEN=$SITE:$SLURM_NNODES; python",
        "echo 'X=$Y; export SEEN=5' > vars.sh; Y=4; . ./vars.sh; python $X",
        "mkdir -p sub; ln -sf ../bin/python sub/other; PATH=$PWD/sub:$PATH; srun other train.py",
        "for lr in 1e-3; do\n  srun python train.py $lr\ndone",
    ],
)
def test_command_gets_the_arguments_and_variables_that_bash_gave_it(bring, fake_command, tmp_path, text):
    fake_command("srun", 'exec "$@"')
    fake_command("python", 'printf "<%s>" "$SEEN" "$@"')
    env = os.environ | {"SITE": "/the site", "SLURM_NNODES": "1", "SLURM_PROCID": "0"}
    experiment, _ = bring(text)
    expected = subprocess.run(["bash", "job.sh"], env=env, check=True, capture_output=True, text=True).stdout

    values = {"rank": 0, "node_count": 1, "config_dir": tmp_path}
    command = [fill(argument, values) for argument in experiment.trainer.command]
    own = [f"{name}={fill(value, values)}" for name, value in experiment.trainer.env.items()]
    job = "\n".join(["set -e", *experiment.resources.setup, 'exec env "$@"'])
    assert subprocess.check_output(["bash", "-c", job, "job", *own, *command], env=env, text=True) == expected != ""


def test_slurms_variables_and_the_rendezvous_become_placeholders(bring):
    experiment, _ = bring(
        "#SBATCH -N 2\nexport MASTER_ADDR=`scontrol show hostname ${SLURM_NODELIST} | head -1`\n"
        "export MASTER_PORT=$((RANDOM + 1024)) NODE_RANK=$SLURM_NODEID\nmodule load cuda\n"
        "srun torchrun --nnodes=$SLURM_NNODES --rdzv-id=$RANDOM --rdzv-endpoint=$MASTER_ADDR:$MASTER_PORT train.py"
    )
    flags = "--nnodes={node_count}", "--rdzv-id={attempt}", "--rdzv-endpoint={master_addr}:{master_port}"
    assert experiment.trainer.command == ("torchrun", *flags, "train.py")
    assert (experiment.trainer.env, experiment.resources.setup) == ({"NODE_RANK": "{node_rank}"}, ("module load cuda",))


@pytest.mark.parametrize(
    ("text", "left_out", "to_check"),
    [
        ("#SBATCH --array=3-5\n#SBATCH -t forever\n#SBATCH -N = 2\n#SBATCH --mem=1G\npython train.py", [1, 2, 3], []),
        ("#SBATCH -N 2-4\n  #SBATCH -p a\n#SBATCH -A $LAB\nsrun python train.py\n#SBATCH -p b", [], [1, 2, 3, 5]),
        ("#SBATCH -N 2\n#SBATCH -n 3\nsrun python train.py", [2], []),
        ("#SBATCH -N 2\ndeepspeed train.py", [], [2]),
        ("srun python prepare.py\nsrun python train.py\nsrun python eval.py\necho done", [3], [1]),
        ("if [ -f x ]; then\n python train.py --resume\nelse\n python train.py\nfi", [1], []),
        ("sbatch -d afterany:$SLURM_JOB_ID $0\npython train.py || sbatch job.sh\nsbatch other.sh", [3], []),
        ("trap 'rm x' EXIT\nrm -rf /tmp/out\nyes | python train.py $1 | grep loss", [1, 3], [2]),
        ("python train.py \\\n  # --a 1 \\\n  --b 2", [3], []),
        ("cd $(dirname $0)\npython train.py < input", [1, 2], []),
        ("python train.py --name '{rank}'\n", [], [1]),
        ("python train.py ../data", [], [1]),
        ("MASTER_ADDR=$(hostname)\nMASTER_ADDR=${MASTER_ADDR}i\npython train.py $MASTER_ADDR", [], [2]),
        ("MASTER_ADDR=$(hostname)\nexport MASTER_ADDR=$(nslookup $MASTER_ADDR)\npython train.py", [2], []),
        ("MASTER_ADDR=node7\nif true; then MASTER_ADDR=${MASTER_ADDR}i; fi\npython train.py", [1, 2], []),
        ("export PYTHONPATH=$SLURM_SUBMIT_DIR:$PYTHONPATH\nPYTHONPATH=`pwd`/src python train.py", [], [1, 2]),
        ("D=$PWD\n[ -d src ] && export PYTHONPATH=$D/src\nPYTHONPATH=src:/opt/x\npython train.py", [], [2]),
        ('srun bash -c "cd /tmp; python $PWD/train.py"', [], [1]),
    ],
)
def test_what_is_lost_or_unsure_is_listed_with_its_line(bring, text, left_out, to_check):
    experiment, written = bring(text)
    assert (lines_of(written, Fate.LEFT_OUT), lines_of(written, Fate.CHECK)) == (left_out, to_check)
    assert "train.py" in " ".join(experiment.trainer.command) and "--resume" not in experiment.trainer.command
    assert all(f"line {note.line}: {note.text}" in written.path.read_text() for note in written.notes)


@pytest.mark.parametrize(
    "text",
    [
        f"export WANDB_API_KEY={SECRET}\nmodule load a\npython train.py",
        f'K="{SECRET}"\nexport HF_TOKEN=$K\npython train.py',
        f"#SBATCH --export=ALL,HF_TOKEN={SECRET},A=1\npython train.py",
        f"HF_TOKEN=${{HF_TOKEN:-{SECRET}}} srun python train.py",
        f'ARGS="--a 1 --hub_token={SECRET}"\npython train.py $ARGS wandb.api_key={SECRET} --api-key \\\n {SECRET}',
        f"wandb login {SECRET}00\nexport https_proxy=http://me:{SECRET}@proxy:80\npython train.py",
        f"if true; then export AWS_SECRET_ACCESS_KEY='{SECRET} b'; fi\npython train.py\nhf auth login --token {SECRET}",
        f': "${{WANDB_API_KEY:={SECRET}}}"\nexport GITHUB_TOKEN_RO={SECRET} MY_TOKEN={SECRET}\npython train.py',
        f"aws configure set aws_secret_access_key {SECRET}\npython train.py\ncurl -s \\\n -u alice:{SECRET} url",
        f"python -c \"import wandb; wandb.login(key='{SECRET}00')\"\npython train.py --pw={SECRET}",
        f'curl -H "X-Api-Key: {SECRET}" url\ndocker login -u me -p {SECRET}\nsshpass -p {SECRET} a\npython train.py',
        f'echo "HF_TOKEN={SECRET}" > .env\necho "HF_TOKEN={SECRET}"\npython train.py',
        f'cat >c.json <<E\n{{"password": "{SECRET}"}}\nE\npython train.py',
    ],
)
def test_no_secret_is_copied_or_shown(tmp_path, trainflow_cli, text):
    (tmp_path / "job.sh").write_text(text)
    done = trainflow_cli("init", "--from-sbatch", tmp_path / "job.sh", "--json")
    assert SECRET not in done.stdout + done.stderr + (tmp_path / "experiment.yaml").read_text()
    assert done.returncode == 1 and any("secret" in note["text"] for note in json.loads(done.stdout)["notes"])


def test_what_only_looks_like_a_secret_stays(bring):
    line = "export HF_TOKEN=$(cat ~/.token)"
    experiment, written = bring(f"{line}\npython train.py --eos_token '</s>' --use_auth_token True --max_token 4096")
    assert experiment.trainer.command[3::2] == ("</s>", "True", "4096")
    assert experiment.resources.setup == (line,) and written.is_whole


@pytest.mark.parametrize(
    ("line", "written"),
    [
        ('if true; then echo "HF_TOKEN: present"; ml a; fi', None),
        ("true || echo 'Set HF_TOKEN=yours first' >&2", "true || echo 'Set HF_TOKEN=... first' >&2"),
        ("export WANDB_API_KEY=local-$(cat ~/.k)", None),
        ('export WANDB_API_KEY="local-`cat ~/.k`"', None),
        ("export MAX_TOKEN=131072", None),
        ("hf auth login --token abc", "hf auth login --token ${LOGIN_TOKEN}"),
        ('cat >/c <<E\n{"sos_token": "<s>"}\nE', None),
        ('cat >/c <<E\npassword: "abc"\nE', 'cat >/c <<E\npassword: "${PASSWORD}"\nE'),
        ("python -c \"login(password='abc')\"", "python -c \"login(password='${PASSWORD}')\""),
    ],
)
def test_redaction_breaks_no_line_and_makes_none_print_a_secret(bring, line, written):
    experiment, outcome = bring(f"{line}\npython train.py")
    assert experiment.resources.setup == (written or line,) and outcome.is_whole == ("${" not in (written or ""))


def test_a_tokenizers_tokens_are_no_secrets(bring):
    flags = (
        "--placeholder_token <cat-toy> --initializer_token toy data.num_token=2000000 --image_token reserved_token_0"
    )
    experiment, written = bring(f"T=toy\npython train.py {flags.replace('<cat-toy>', repr('<cat-toy>'))} --token $T")
    assert experiment.trainer.command[2:] == (*flags.split(), "--token", "toy") and written.is_whole


@pytest.mark.parametrize("folder", ["${DIR}", "$PWD", "$SLURM_SUBMIT_DIR", "HERE"])
def test_program_is_the_one_in_the_copy_of_the_code(bring, tmp_path, folder):
    text = f'DIR=`pwd`\nsrun sh -c "python {folder}/train.py --save $DIR/out"'
    experiment, written = bring(text.replace("HERE", str(tmp_path)))
    assert experiment.trainer.command == ("python", "./train.py", "--save", "{config_dir}/out")
    assert not lines_of(written, Fate.CHECK)


def test_paths_stay_what_they_were_from_another_folder(tmp_path):
    (code := tmp_path / "a $b" / "src").mkdir(parents=True)
    (code / "train.py").touch()
    (script := code.parent / "slurm" / "job.sh").parent.mkdir()
    script.write_text("cd src\npython train.py --data $SLURM_SUBMIT_DIR/data")
    experiment = load_experiment(write_experiment(script, tmp_path / "new" / "one").path)
    assert (experiment.config_dir, experiment.code.root) == (code.parent, code)
    assert experiment.trainer.command[-1] == "{config_dir}/data"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("echo a\npython 'train.py", "job.sh:2: this quote is never closed"),
        ("\nif true; then\npython train.py", "job.sh:2: this if has no fi"),
        ("python train.py\ncat <<E\na", "job.sh:2: no line ends this here-document"),
        ("module load a", "no command in it starts a trainer"),
        ("#!/usr/bin/env python\nprint(1)", "job.sh:1: this is no script for bash"),
        ("srun $@", "job.sh:1: this starts no program"),
        ("A=ab\n" + "A=$A$A\n" * 60 + "python $A", "expand to over"),
        ("python " + "$(" * 5000, "nested too deeply"),
        ("#" * 2**17 + "\npython", "is over 128 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals_write_nothing(bring, tmp_path, text, said):
    with pytest.raises(InputError, match=said):
        bring(text)
    assert not (tmp_path / "experiment.yaml").exists()


def test_script_is_not_run_and_no_file_is_replaced(tmp_path, trainflow_cli):
    (script := tmp_path / "job.sh").write_text(f"A=$(touch {tmp_path}/ran)\ntouch {tmp_path}/ran\npython train.py $A")
    assert trainflow_cli("init", "--from-sbatch", script).returncode == 0
    (tmp_path / "experiment.yaml").write_text("mine")
    done = trainflow_cli("init", tmp_path, "--from-sbatch", script)
    assert done.returncode == 2 and "is not replaced" in done.stderr
    assert (tmp_path / "experiment.yaml").read_text() == "mine" and not (tmp_path / "ran").exists()
    assert trainflow_cli("init").returncode == 2


def test_written_file_trains(project):
    project.config.unlink()
    text = "#SBATCH -J toy -n 2 -N 1\nFLAG=$(echo -S)\nsrun {} $FLAG toy_trainer.py | tee out"
    (project.folder / "job.sh").write_text(text.format(sys.executable))
    write_experiment(project.folder / "job.sh")
    project.config.write_text(project.config.read_text().replace("resources:\n", "resources:\n  executor: local\n"))
    project.submit()
    assert project.await_end().phase == "finished" and len(project.events("start")) == 2
