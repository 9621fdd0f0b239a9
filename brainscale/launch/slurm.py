"""Running a job under Slurm."""

import csv
import io
import math
import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import model_validator

from brainscale.config.profile import SlurmProfile, is_secret
from brainscale.errors import UserError
from brainscale.launch import job_request, scheduler
from brainscale.launch.job_request import ENTRY, VARIABLE, Request
from brainscale.launch.scheduler import ScheduledJob, SchedulerError, State, call
from brainscale.runtime import storage

# The variables that a Slurm job inherits.
#
# Slurm keeps all that `sbatch` sees, on its controller and at some sites in its database. So it sees only
# those known to hold no secret. The others reach the job through a file that only the user can read.

_HARMLESS = re.compile(
    r"\w*PATH|HOME|USER|LOGNAME|SHELL|LANG|TZ|TMPDIR|KRB5CCNAME|VIRTUAL_ENV|CONDA_PREFIX|CUDA_HOME"
    r"|SLURM_(CONF|CONF_SERVER|CLUSTERS)|AWS_(PROFILE|\w*REGION|ENDPOINT_URL\w*|CA_BUNDLE|\w+_FILE)"
    r"|(LC|XDG|SBATCH|BRAINSCALE|NCCL|GLOO|OMP|NUMBA|TRITON)_\w+"
)
# Inside an allocation, these describe that one. srun would take them for options, and Ray for its resources.
_OF_AN_ALLOCATION = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$)\w+|(SLURMD|SRUN|PMI|PMIX)_\w+|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
# The secrets that a job can use, by the text that shows in it if it does.
_CREDENTIALS = {
    "://": re.compile(r"(AWS|FSSPEC|AZURE|GOOGLE|HF)_\w+|\w+_proxy", re.IGNORECASE),
    "mlflow": re.compile(r"MLFLOW_\w+"),
    "wandb": re.compile(r"WANDB_\w+"),
}


def _inherited() -> dict[str, str]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not _OF_AN_ALLOCATION.fullmatch(name)
    }
    if "SLURM_JOB_ID" in os.environ:  # a folder that ends with that job
        variables.pop("TMPDIR", None)
    return variables


def _holds_secret(name: str, value: str) -> bool:
    return is_secret(name) or storage.redact(value) != value


def public_variables() -> dict[str, str]:
    """What Slurm's programs are run with."""
    return {
        name: value
        for name, value in _inherited().items()
        if _HARMLESS.fullmatch(name) and not _holds_secret(name, value)
    }


def private_path(job_name: str) -> Path:
    return scheduler.path(f"{job_name}.env")


def remove_private(job_name: str) -> None:
    with suppress(OSError):
        private_path(job_name).unlink()


def write_private(request: Request) -> None:
    """Leaves out the secrets that the job has no use for."""
    needed = [names for sign, names in _CREDENTIALS.items() if sign in request.encode()]
    sent = public_variables()
    lines = [
        # What the node and its login shell have set stays, as it would over an inherited value.
        f'[ -n "${{{name}+set}}" ] || export {name}={shlex.quote(value)}\n'
        for name, value in _inherited().items()
        if name not in sent
        and (not _holds_secret(name, value) or any(names.fullmatch(name) for names in needed))
    ]
    path = private_path(request.name)
    try:
        scheduler.write(path, os.fsencode("".join(lines)))
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Set XDG_STATE_HOME to a folder of your "
            "own that the nodes mount."
        ) from error


# A job under Slurm: the batch script, and the commands that follow it.

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT"
# The reasons for pending that no wait will end. InvalidAccount is not one: some releases show it for a sound
# job until they have scheduled it.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|InvalidQOS|NotAllowed|NeverSatisfied"
    r"|PerJob|PerNode|QOSMin|MaxMemPerLimit"
)
_REMEDY = "Check nodes, gpus, cpus, memory, time, partition, account and qos in the profile."

# USR1 means checkpoint and requeue. TERM means that Slurm is ending the job, which no USR1 undoes.
_TRAPS = """\
signal=
head=
forward() {
    [ "$signal" = TERM ] || signal=$1
    [ -z "$head" ] || kill -s "$signal" "$head" 2>/dev/null
}
trap 'forward USR1' USR1
trap 'forward TERM' TERM
"""
_INHERITANCE = """\
# The submitter's other variables, which Slurm is not given to keep.
if [ -r "$variables" ]; then
    . "$variables"
else
    echo "This node cannot read $variables, so the job goes without the variables in it."
fi
unset SLURM_CLUSTERS
"""
_NOTICE = """\
# Slurm announces a pre-emption to a job's steps alone. This idle one passes the notice on.
(
    srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" --export=ALL --mpi=none sleep infinity
    [ $? -le 128 ] || kill -s USR1 $$
) </dev/null &>/dev/null &
"""
_ALONE = """\
"${node[@]}" --role=head >/dev/null &
head=$!
"""
_TOGETHER = """\
# The head sends its address and a new token down this pipe. The other nodes leave when it closes.
pipe=$(mktemp -d)/pipe && mkfifo "$pipe" || exit
others=$((SLURM_JOB_NUM_NODES - 1))
# scancel sends SIGTERM to all the script's processes. srun would then kill its tasks, so it is detached.
exec {from_others}< <(
    setsid srun --nodes="$others" --ntasks="$others" --ntasks-per-node=1 \\
        --cpus-per-task="$SLURM_CPUS_PER_TASK" --exclude="$SLURMD_NODENAME" --export=ALL --input=all \\
        --mpi=none --kill-on-bad-exit=0 --wait=0 --no-kill "${node[@]}" --role=worker <"$pipe" &
)
exec {to_others}>"$pipe"
rm -r "${pipe%/*}"
"${node[@]}" --role=head >&"$to_others" {to_others}>&- &
head=$!
exec {to_others}>&-
"""
_ENDING = """\
[ -z "$signal" ] || forward "$signal"
# A signal ends a wait early.
while kill -0 "$head" 2>/dev/null; do wait "$head"; done
wait "$head"
code=$?
head=
# The other nodes get a while to clean up, but one that hangs must not cost the requeue.
[ -z "$from_others" ] || timeout 30 cat <&"$from_others"
# After a TERM, Slurm may requeue the job itself, which then needs its variables again.
[ "$signal" != TERM ] || exit "$code"
if [ "$code" -eq $((128 + $(kill -l USR1))) ]; then
    if [ "${SLURM_RESTART_COUNT:-0}" -lt "$requeues" ]; then
        echo "The job's time on these nodes is ending, so it goes back into the queue."
        scontrol requeue "$SLURM_JOB_ID"
        exit "$code"
    else
        echo "The job's time is up, and the profile allows $requeues requeue(s). Submit again to go on."
    fi
fi
rm -f "$variables"
exit "$code"
"""


def _log_path(request: Request, profile: SlurmProfile) -> str:
    beside_run = storage.join(request.output, "cluster") if job_request.is_path(request.output) else "."
    folder = os.path.abspath(os.path.expanduser(profile.logs or beside_run))
    if re.search(r"[\r\n]", folder):
        raise UserError(
            "logs: Slurm cannot write to a path with a line break. Name another folder in the profile."
        )
    return os.path.join(folder, f"{request.name}.out")


def _literal_pattern(path: str) -> str:
    """Slurm replaces %j and the like in a file's name, unless the name has a backslash."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _options(request: Request, profile: SlurmProfile) -> list[str]:
    gpus = ":".join(["gpu", *filter(None, [profile.gpu_type]), str(profile.gpus)])
    # A second --gres would replace the first.
    resources = [each.removeprefix("--gres=") for each in profile.directives if each.startswith("--gres=")]
    values = {
        "job-name": request.name,
        "nodes": profile.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": profile.cpus,
        "gres": ",".join([gpus] * bool(profile.gpus) + resources),
        "mem": profile.memory and f"{profile.memory}M",
        "time": profile.time and "{}:{:02}:00".format(*divmod(math.ceil(profile.time / 60), 60)),
        "partition": profile.partition,
        "account": profile.account,
        "qos": profile.qos,
        "output": _literal_pattern(_log_path(request, profile)),
        "open-mode": "append",
        "signal": f"B:USR1@{profile.grace}",
    }
    options = [f"--{name}={value}" for name, value in values.items() if value] + ["--requeue"]
    # Without a range of workers, the loss of a node requeues the job instead.
    options += ["--no-kill"] * isinstance(request.job["compute"]["workers"], list)
    return options + [each for each in profile.directives if not each.startswith("--gres=")]


def _directive(option: str) -> str:
    """sbatch has quoting rules of its own."""
    name, _, value = option.partition("=")
    if re.search(r"""[\s"'\\#]""", value):
        option = '{}="{}"'.format(name, re.sub(r'(["\\])', r"\\\1", value))
    return f"#SBATCH {option}"


def _mount(folder: str) -> str:
    """Apptainer reads this as CSV, whereas --bind would split a path at commas and colons."""
    csv.writer(row := io.StringIO()).writerow(["type=bind", f"source={folder}", f"destination={folder}"])
    return f"--mount={row.getvalue().rstrip()}"


def _node_command(request: Request, profile: SlurmProfile) -> list[str]:
    command = [profile.python or ("python" if profile.image else sys.executable), *ENTRY]
    command += [f"--gpus={profile.gpus}"] + [f"--interface={profile.interface}"] * bool(profile.interface)
    if not profile.image:
        return command
    job_request.check_path("image", image := storage.absolute(profile.image), profile)
    paths = job_request.mount_points(request.job)
    mounts = map(_mount, sorted({*profile.shared, *paths, *filter(None, [profile.scratch])}))
    return ["apptainer", "exec", "--no-eval", *["--nv"] * bool(profile.gpus), *mounts, image, *command]


class SlurmJob(ScheduledJob):
    id: int
    log_path: str
    cluster: str | None = None  # of the site's several, where `--clusters` chose one

    @model_validator(mode="after")
    def _its_own_log(self) -> Self:
        if os.path.basename(self.log_path) != f"{self.name}.out":
            raise ValueError("log_path is not this job's log")
        return self

    @classmethod
    def render(cls, request: Request, profile: SlurmProfile) -> str:
        # Packages in the user's home would shadow the image's.
        own = {
            "TMPDIR": profile.scratch,
            "PYTHONNOUSERSITE": profile.image and "1",
            VARIABLE: request.encode(),
        }
        variables = profile.env | {name: value for name, value in own.items() if value}
        lines = [
            "#!/bin/bash -l" if profile.setup else "#!/bin/bash",  # `module` is defined by a login shell
            *map(_directive, _options(request, profile)),
            "",
            _TRAPS,
            f"variables={shlex.quote(str(private_path(request.name)))}",
            _INHERITANCE,
            *(["set -e", *profile.setup, "set +e", ""] if profile.setup else []),
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            'mkdir -p "${TMPDIR:-/tmp}" || exit',
            f"node=({shlex.join(_node_command(request, profile))})",
            f"requeues={profile.requeues}",
            "",
            _NOTICE,
            _TOGETHER if profile.nodes > 1 else _ALONE,
            _ENDING,
        ]
        return "\n".join(lines)

    @classmethod
    def submit(cls, request: Request, profile: SlurmProfile) -> Self:
        script, log_path = cls.render(request, profile), _log_path(request, profile)
        if profile.image and not storage.exists(image := storage.absolute(profile.image)):
            raise UserError(f"image: {image} does not exist. Build or pull it first.")
        # Slurm fails a job whose log has no folder, and has nowhere to say why.
        if not job_request.is_reachable(log_path, profile):
            raise UserError(f"logs: the nodes cannot write {log_path}. Name a folder that they all mount.")
        storage.check_writable(os.path.dirname(log_path))
        write_private(request)
        # The options are given again, because SBATCH_* variables beat a script's directives.
        command = ["sbatch", "--parsable", *_options(request, profile)]
        try:
            answer = call(*command, text=script, env=public_variables())
        except SchedulerError as error:
            remove_private(request.name)
            raise SchedulerError(f"{error} {_REMEDY}") from error
        number, _, cluster = answer.split()[-1].partition(";")
        job = cls(name=request.name, id=int(number), log_path=log_path, cluster=cluster or None)
        # Slurm by default queues for ever what exceeds a limit, and `sbatch --test-only` passes some of it.
        with suppress(SchedulerError):
            if _HOPELESS.search(reason := job.state().reason):
                job.cancel()
                raise UserError(f"Slurm says {reason}, and the job is withdrawn. {_REMEDY}")
        return job

    @property
    def title(self) -> str:
        return f"Slurm job {self.id}" + (f" on {self.cluster}" if self.cluster else "")

    def _call(self, program: str, *arguments: str) -> str:
        where = [f"--clusters={self.cluster}"] if self.cluster else []
        return call(program, *where, *arguments, env=public_variables())

    def state(self) -> State:
        shown = self._call("scontrol", "--oneliner", "show", "job", str(self.id))
        # The first of each, since the user's own text comes later.
        job = dict(reversed(re.findall(r"\b(JobName|JobState|Reason|ExitCode)=(\S+)", shown)))
        if job.get("JobName") != self.name:
            raise SchedulerError(
                f"This Slurm's job {self.id} is another one. Use a machine of the job's cluster."
            )
        code, signal = map(int, job["ExitCode"].split(":"))
        ended, reason = job["JobState"] in _ENDED.split(), job["Reason"]
        reason = "" if reason in ("None", "NonZeroExitCode") else reason
        if not ended and _HOPELESS.search(reason):
            reason += ", so it would never start"
        return State(job["JobState"], ended, (128 + signal if signal else code) if ended else None, reason)

    def log(self) -> str:
        try:
            return Path(self.log_path).read_text(errors="replace")
        except OSError as error:
            raise SchedulerError(f"Cannot read {self.log_path}: {error.strerror}.") from error

    def cancel(self) -> None:
        self._call("scancel", f"--name={self.name}", str(self.id))
        self.clean_up()

    def clean_up(self) -> None:
        remove_private(self.name)
