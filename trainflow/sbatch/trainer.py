"""The section `trainer`, the `setup` that it needs, and what the user has yet to do to it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainflow.sbatch.launch import ScriptLaunch
from trainflow.sbatch.notes import Fate
from trainflow.sbatch.outline import LAUNCHER
from trainflow.sbatch.redaction import is_secret
from trainflow.sbatch.setup import ScriptSetup
from trainflow.sbatch.shape import JobShape
from trainflow.sbatch.words import Deferred, Word, as_command, deferred_in, joined, text_of

_PLACEHOLDER = re.compile(
    r"\{((run|checkpoint|config)_dir|plan|params|resume_from|resuming|attempt|heartbeat|python"
    r"|(local_|node_)?rank|(local_)?world_size|node_count|master_(addr|port))\}"
)
_SAVES = re.compile(
    r"[-+]*([\w.]+[._-])?(out|output|save|ckpt|checkpoints?|dump|root|logs)[-_.]?(dir|path|folder)|--save"
)
_RESUMES = re.compile(r"[-+]*([\w.]+[._-])?(resume[\w-]*|init[-_]from|ckpt[-_]path|restore[\w-]*)|--load")
_ONLY_ON_THE_FIRST_NODE = '[ "$TRAINFLOW_RANK" = 0 ] || exit 0'


@dataclass(frozen=True)
class ScriptTrainer:
    command: list[str]
    env: dict[str, str]
    setup: list[str]
    to_do: list[str]


def trainer_of(launch: ScriptLaunch, setup: ScriptSetup, shape: JobShape, line: int) -> ScriptTrainer:
    variables = setup.expander.variables
    late = {name: word for name, word in launch.env.items() if deferred_in([word]) or is_secret(name)}
    words: list[Word] = [("env",), *(joined([f"{name}=", *word]) for name, word in late.items())] if late else []
    words += launch.words
    parts = deferred_in(words)
    names = sorted({part.variable for part in parts if part.variable})
    arrays = sorted({part.variable for part in parts if part.variable and "[" in part.source})
    lines, env = setup.finish(names)
    env |= {name: text_of(word) for name, word in launch.env.items() if name not in late}

    may_be_set = [name for name in names if name in variables.own or setup.sources_a_file()]
    if hidden := [name for name in may_be_set if name not in variables.exported and name not in arrays]:
        lines.append(f"export {' '.join(hidden)}")
    # No process inherits an array.
    lines += [f'export {name}_ARRAY="$(declare -p {name})"' for name in arrays]
    first = [f'eval "${name}_ARRAY"' for name in arrays]
    if launch.srun is None and shape.tasks > 1:
        first.insert(0, _ONLY_ON_THE_FIRST_NODE)
    for source, doubt in _doubts(launch, parts, setup, shape):
        setup.expander.notes.add(line, Fate.CHECK, source, doubt)
    to_do = list(_to_do(launch))
    if parts or first or launch.is_a_shell_line:
        to_do.append('A shell reads the command, so put a path in quotes there: "{checkpoint_dir}".')
    return ScriptTrainer(as_command(words, first), env, lines, to_do)


def _doubts(
    launch: ScriptLaunch, parts: Sequence[Deferred], setup: ScriptSetup, shape: JobShape
) -> Iterator[tuple[str, str]]:
    texts = [text_of(word) for word in launch.words]
    computed = dict(setup.expander.computed)
    for name in sorted({part.variable for part in parts if part.variable and not is_secret(part.variable)}):
        if name in setup.expander.variables.own or name.startswith("SLURM"):
            problem = "each job works this out anew. A folder that is named after it may not be found again to resume."
            yield computed.get(name, f"${name}"), problem
        else:
            yield f"${name}", "the script does not set this. The job has to inherit it, or get it from `setup`."
    for word in launch.words:
        if any(not part.variable for part in deferred_in([word])):
            yield text_of(word), "a shell expands this in each task, where the trainer starts."
        if re.search(r"(^|=)\.\./", text_of(word)):
            yield text_of(word), "this leads out of the copy of the code. Start it with {config_dir}, or write it out."
        for found in filter(None, (_PLACEHOLDER.search(part) for part in word if isinstance(part, str))):
            yield found[0], "this is a placeholder to trainflow, which will fill it in."
    if launch.srun is None and shape.tasks > 1:
        yield texts[0], "with no srun this ran on the first node alone, and the command sees to it that it still does."
    if launch.is_a_shell_line:
        yield "bash -c", 'its text is kept whole. Add "$@" to it, and a last argument `bash`, for appended arguments.'
    whole = " ".join(texts)
    if re.search(r"(^|[\s/])(srun|mpirun|mpiexec)\s", whole):
        yield whole, "this starts tasks of its own, and is itself a task now. Set tasks_per_node and take it out."
    elif LAUNCHER.search(whole) and shape.tasks_per_node > 1:
        yield whole, f"{shape.tasks_per_node} launchers start on each node, as in the script. One is usual."
    elif launch.srun is None and re.match(r"((ba)?sh\s+)?\S+\.sh\b", whole):
        yield whole, "this file was not read. If it calls srun, bring over that file in place of this one."


def _to_do(launch: ScriptLaunch) -> Iterator[str]:
    texts = [one for word in launch.words for one in text_of(word).split()]
    flags = [text.partition("=")[0] for text in texts if text.startswith("-") or "=" in text]
    saves = next((flag for flag in flags if _SAVES.fullmatch(flag)), None)
    yield (
        f"Have the trainer save to {{checkpoint_dir}}{f', probably with {saves}' if saves else ''}. "
        "Or set checkpoints.dir to the folder that it saves to, which must not be a relative one."
    )
    resumes = next((flag for flag in flags if _RESUMES.fullmatch(flag)), None)
    move = f"Move {resumes}" if resumes else "If the trainer needs a flag to resume, add that"
    yield (
        f"{move} to trainer.resume_args, "
        "a list that is appended to the command only when there is a checkpoint. {resume_from} is its path."
    )
