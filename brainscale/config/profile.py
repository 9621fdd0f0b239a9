"""A cluster profile: where a job runs, and on how much."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from brainscale.config.compute import Device, Workers
from brainscale.config.loading import Section, Text, read_yaml, resolve, validate
from brainscale.errors import UserError
from brainscale.runtime import storage

_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSPHRASE|(TOKEN|PASSWD|APIKEY|CONNECTION_STRING)$|(^|_)(KEY|KEY_ID|PASS|PAT|JWT)$",
    re.IGNORECASE,
)
# The sbatch options that the profile's own keys set, or that the script depends on.
_OWN_DIRECTIVES = (
    "account array chdir cpus-per-task error gpus gpus-per-node gpus-per-task job-name mem no-requeue nodes "
    "ntasks ntasks-per-node open-mode output partition qos signal time wait wrap"
)


def is_secret(name: str) -> bool:
    """Tells a secret by the name of an environment variable."""
    return bool(_SECRET_NAME.search(name))


def _seconds(value: Any) -> int:
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        return sum(
            int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
        )
    if span := re.fullmatch(r"(\d*\.?\d+) ?(s|m|min|h|d)", text):
        return round(float(span[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[span[2][0]])
    raise ValueError(f"cannot read {value!r}. Write a time such as 90s, 30m, 12h, 2d or 1-12:00:00.")


def _mebibytes(value: Any) -> int:
    if size := re.fullmatch(r"(\d*\.?\d+) ?([mgt])i?b?", str(value).strip().lower()):
        return round(float(size[1]) * 1024 ** "mgt".index(size[2]))
    raise ValueError(f"cannot read {value!r}. Write a size such as 512M or 64G.")


def _matching(pattern: str, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"cannot use {storage.redact(text)!r}. {remedy}")
        return text

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Seconds = Annotated[PositiveInt, BeforeValidator(_seconds)]
Mebibytes = Annotated[PositiveInt, BeforeValidator(_mebibytes)]
Line = Annotated[Text, _matching(r"[^\r\n]+", "Write it on one line.")]
Value = Annotated[
    str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)
]
Variable = Annotated[
    str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "Use letters, digits and _ in a variable's name.")
]
Folder = Annotated[Line, _matching(r"/.*", "Write an absolute path.")]
Folders = Annotated[list[Folder], BeforeValidator(_as_list)]
Directive = Annotated[
    Line, _matching(r"--[a-z][a-z-]*(=.+)?", "Write one long option: --name or --name=value.")
]
KubernetesName = Annotated[
    Text,
    _matching(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", "Kubernetes takes lower-case letters, digits, - and dots."),
]


class Profile(Section):
    """Where a job runs, and on how much. These keys are for every scheduler."""

    scheduler: Literal["ray", "slurm", "kuberay"]
    """Decides which further keys apply."""
    workers: Workers | None = None
    """A count, or a range such as `[2, 8]`. Unset, the job's on Ray, and elsewhere one per GPU, or per node
    without GPUs, divided among the job's `compute.parallel_runs`."""
    time: Seconds | None = None
    """The job checkpoints and ends before this, such as `90m`, `24h` or `1-12:00:00`. Slurm then requeues
    it."""
    grace: Seconds = Field(default="5m", validate_default=True)
    """The time to finish a step and checkpoint: before `time` is up, after `stop`, and when Kubernetes
    deletes a pod."""
    wait: Seconds = Field(default="10m", validate_default=True)
    """The time that missing nodes get, before the job fails and says what it lacks."""
    env: dict[Variable, Value] = Field(default_factory=dict)
    """Variables for the job and its workers. Secrets are refused, and on Ray so is `$`."""

    @field_validator("env")
    @classmethod
    def _no_secrets(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if is_secret(name) or storage.redact(value) != value:
                raise ValueError(
                    f"{name} holds a secret, which others could read in what is sent. Remove it, and give it "
                    "to the nodes as docs/clusters.md says under Secrets."
                )
            if name.startswith("RAY_AUTH_"):
                raise ValueError(f"{name} would change how Ray checks its token. Remove it.")
        return env

    @model_validator(mode="after")
    def _time_to_work(self) -> Self:
        # Slurm can signal a minute early.
        if self.time and self.time <= self.grace + 60:
            raise ValueError("time must exceed grace by over a minute. Raise time, or lower grace.")
        return self


class RayProfile(Profile):
    """A Ray cluster that is already running."""

    address: Annotated[
        Text,
        _matching(
            r"https?://[^\s@?]+", "Write the dashboard's URL, such as http://head:8265, with no password."
        ),
    ]
    """The URL of the head's dashboard."""
    device: Device | None = None
    """Unset, the job's. Use `cuda` where GPU nodes are started on demand. An autoscaler is asked for the
    fewest workers."""
    send_code: bool = True
    """Sends the `brainscale` package. Its dependencies must be in the nodes' `python`."""
    shared: Folders = Field(default_factory=list)
    """Folders that every node mounts."""

    @field_validator("env")
    @classmethod
    def _no_dollars(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if "$" in value:
                raise ValueError(f"Ray would expand the $ in {name}. Set it where the nodes are started.")
        return env


class Allocation(Profile):
    """On Slurm and Kubernetes, the nodes are the job's own."""

    nodes: PositiveInt = 1
    """How many to ask for."""
    gpus: NonNegativeInt = 0
    """Per node."""
    cpus: PositiveInt = 4
    """Per node."""
    memory: Mebibytes | None = None
    """Per node, in binary sizes such as `512M` or `64G`. Unset, the site's."""

    @model_validator(mode="after")
    def _a_core_for_each_gpu(self) -> Self:
        if self.cpus < self.gpus:
            raise ValueError(f"each GPU's worker needs a core. Raise cpus to {self.gpus} or more.")
        return self


class SlurmProfile(Allocation):
    """A batch job that starts a private Ray cluster on its allocation."""

    gpu_type: Line | None = None
    """Such as `a100`. Unset, the site's."""
    partition: Line | None = None
    """Unset, the site's."""
    account: Line | None = None
    """Unset, the site's."""
    qos: Line | None = None
    """Unset, the site's."""
    directives: Annotated[list[Directive], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Further `sbatch` options, each as `--name` or `--name=value`, without quotes."""
    setup: Annotated[list[Text], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Lines for a login shell, run first. One that fails ends the job. `${...}` here is the shell's."""
    requeues: NonNegativeInt = 50
    """How often the job may requeue itself."""
    image: (
        Annotated[Line, _matching(r"(?!\w+://).*", "Nodes download nothing, so pull it to a file.")] | None
    ) = None
    """An Apptainer file (1.1 or later). The job's folders, those of its masks and atlases, `shared` and
    `scratch` are mounted in it."""
    python: Line | None = None
    """Unset, the one that submits, or with an image its `python`."""
    interface: Line | None = None
    """The network interface for Ray, gloo and NCCL. Unset, that of the host's name."""
    scratch: Folder | None = None
    """A node-local folder. Unset, `TMPDIR`. """
    shared: Folders = Field(default_factory=list)
    """Folders to mount in the image, or that are shared although under `/tmp`."""
    logs: Line | None = None
    """The folder of Slurm's log. Unset, `RUN/cluster`, or the working directory for a run on S3."""

    @field_validator("directives")
    @classmethod
    def _leave_ours_alone(cls, directives: list[str]) -> list[str]:
        for directive in directives:
            name, _, value = directive.removeprefix("--").partition("=")
            if name in _OWN_DIRECTIVES.split() or (name == "gres" and re.search(r"\bgpu\b", value)):
                raise ValueError(f"brainscale decides --{name}, from the profile's other keys. Remove it.")
        return directives

    @field_validator("setup", "directives")
    @classmethod
    def _no_written_secrets(cls, lines: list[str]) -> list[str]:
        for name in re.findall(r"""(\w+)=(?!["']?[$`])""", "\n".join(lines)):
            if is_secret(name) and name.isupper():
                raise ValueError(
                    f'{name} would be written into the script. Read it there: {name}="$(cat FILE)".'
                )
        return lines


class Toleration(Section):
    """Each entry lets the worker pods onto nodes with a taint."""

    key: Text | None = None
    """The taint's key."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """`Exists` matches any value."""
    value: Value | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """Unset, any."""


class KubeRayProfile(Allocation):
    """A RayJob, whose nodes are worker pods."""

    image: Annotated[Text, _matching(r"[\w][\w./:@-]*", "Write it as REGISTRY/NAME:TAG.")]
    """It must have the same brainscale and Ray as the machine that submits."""
    memory: Mebibytes = Field(default="16G", validate_default=True)
    """Per pod."""
    shared_memory: Mebibytes = Field(default="4G", validate_default=True)
    """`/dev/shm`, as a part of `memory`."""
    head_memory: Mebibytes = Field(default="8G", validate_default=True)
    """The head is a further pod with two cores, and runs no workers."""
    context: Line | None = None
    """Unset, kubectl's."""
    namespace: KubernetesName | None = None
    """Unset, kubectl's."""
    secrets: Annotated[list[KubernetesName], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Secrets whose keys become variables."""
    image_pull_secret: KubernetesName | None = None
    """The Secret that gives access to the image."""
    service_account: KubernetesName | None = None
    """For workload identity."""
    volumes: dict[KubernetesName, Folder] = Field(default_factory=dict)
    """Claims and their mount points."""
    user: NonNegativeInt | None = None
    """The id that the pods run as. Unset, the image's 1000."""
    fs_group: Literal[False] | NonNegativeInt = 1000
    """The group that Kubernetes gives the volumes to, so that the pods can write. `false` leaves their
    files' group and permissions alone."""
    resources: dict[Text, PositiveInt] = Field(default_factory=dict)
    """Further devices for each worker pod, such as `{rdma/hca: 1}`, except under `--stage shard`."""
    capabilities: Annotated[list[Line], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Added to the worker pods, such as `IPC_LOCK` for RDMA. They take effect only with `user: 0`."""
    annotations: dict[Text, Value] = Field(default_factory=dict)
    """The annotations of the worker pods, such as the networks that Multus attaches, except under `--stage
    shard`."""
    node_selector: dict[Text, Value] = Field(default_factory=dict)
    """The node selector of the worker pods, except under `--stage shard`."""
    tolerations: list[Toleration] = Field(default_factory=list)
    """The tolerations of the worker pods, except under `--stage shard`."""
    labels: dict[Text, Value] = Field(default_factory=dict)
    """The labels of the RayJob. `kueue.x-k8s.io/queue-name` puts it in a Kueue queue."""

    @field_validator("resources")
    @classmethod
    def _only_further_ones(cls, resources: dict[str, int]) -> dict[str, int]:
        for name, key in {"cpu": "cpus", "memory": "memory", "nvidia.com/gpu": "gpus"}.items():
            if name in resources:
                raise ValueError(f"the key {key} decides {name}. Remove it here.")
        return resources

    @model_validator(mode="after")
    def _shared_memory_fits(self) -> Self:
        if self.shared_memory >= self.memory:
            raise ValueError("shared_memory counts toward memory. Lower it, or raise memory.")
        return self


PROFILES: dict[str, type[Profile]] = {"ray": RayProfile, "slurm": SlurmProfile, "kuberay": KubeRayProfile}


def load_profile(url: str, overrides: Sequence[str] = ()) -> Profile:
    written = read_yaml(url)
    # These lines are the shell's, and so is their ${...}.
    for_shell = {"setup": written.pop("setup")} if "setup" in written else {}
    values = for_shell | resolve(written, overrides, url)
    # A list whose entries are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None}
    if (schema := PROFILES.get(str(values.get("scheduler")))) is None:
        raise UserError(
            f"{url}: scheduler must be ray, slurm or kuberay. Start from a profile in cluster/, which "
            "`brainscale init` writes."
        )
    return validate(schema, values, url)
