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

from brainscale import storage
from brainscale.config.compute import Device, Workers
from brainscale.config.loading import Section, Text, read_yaml, resolve, validate
from brainscale.errors import UserError

_SECRET_NAME = re.compile(r"SECRET|PASSWORD|(^|_)(TOKEN|PASSWD|KEY|KEY_ID)$", re.IGNORECASE)
# The sbatch options that the profile's own keys set, or that the script depends on.
_OWN_DIRECTIVES = (
    "account array chdir cpus-per-task error gpus gpus-per-node gpus-per-task job-name mem no-requeue nodes "
    "ntasks ntasks-per-node open-mode output partition qos signal time wait wrap"
)


def is_secret(name: str) -> bool:
    """Of an environment variable."""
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
    scheduler: Literal["ray", "slurm", "kuberay"]
    workers: Workers | None = None
    time: Seconds | None = None
    grace: Seconds = 300
    wait: Seconds = 600
    env: dict[Variable, Value] = Field(default_factory=dict)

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
    address: Annotated[
        Text,
        _matching(
            r"https?://[^\s@?]+", "Write the dashboard's URL, such as http://head:8265, with no password."
        ),
    ]
    device: Device | None = None
    send_code: bool = True
    shared: Folders = Field(default_factory=list)

    @field_validator("env")
    @classmethod
    def _no_dollars(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if "$" in value:
                raise ValueError(f"Ray would expand the $ in {name}. Set it where the nodes are started.")
        return env


class Allocation(Profile):
    """Nodes that are the job's own. The sizes are per node."""

    nodes: PositiveInt = 1
    gpus: NonNegativeInt = 0
    cpus: PositiveInt = 4
    memory: Mebibytes | None = None

    @model_validator(mode="after")
    def _a_core_for_each_gpu(self) -> Self:
        if self.cpus < self.gpus:
            raise ValueError(f"each GPU's worker needs a core. Raise cpus to {self.gpus} or more.")
        return self


class SlurmProfile(Allocation):
    gpu_type: Line | None = None
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    directives: Annotated[list[Directive], BeforeValidator(_as_list)] = Field(default_factory=list)
    setup: Annotated[list[Text], BeforeValidator(_as_list)] = Field(default_factory=list)
    requeues: NonNegativeInt = 50
    image: (
        Annotated[Line, _matching(r"(?!\w+://).*", "Nodes download nothing, so pull it to a file.")] | None
    ) = None
    python: Line | None = None
    interface: Line | None = None
    scratch: Folder | None = None
    shared: Folders = Field(default_factory=list)
    logs: Line | None = None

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
    key: Text | None = None
    operator: Literal["Equal", "Exists"] = "Equal"
    value: Value | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubeRayProfile(Allocation):
    image: Annotated[Text, _matching(r"[\w][\w./:@-]*", "Write it as REGISTRY/NAME:TAG.")]
    memory: Mebibytes = 16 * 1024
    shared_memory: Mebibytes = 4 * 1024
    head_memory: Mebibytes = 8 * 1024
    context: Line | None = None
    namespace: KubernetesName | None = None
    secrets: Annotated[list[KubernetesName], BeforeValidator(_as_list)] = Field(default_factory=list)
    image_pull_secret: KubernetesName | None = None
    service_account: KubernetesName | None = None
    volumes: dict[KubernetesName, Folder] = Field(default_factory=dict)
    node_selector: dict[Text, Value] = Field(default_factory=dict)
    tolerations: list[Toleration] = Field(default_factory=list)
    labels: dict[Text, Value] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _shared_memory_fits(self) -> Self:
        if self.shared_memory >= self.memory:
            raise ValueError("shared_memory counts toward memory. Lower it, or raise memory.")
        return self


_PROFILES: dict[str, type[Profile]] = {"ray": RayProfile, "slurm": SlurmProfile, "kuberay": KubeRayProfile}


def load_profile(url: str, overrides: Sequence[str] = ()) -> Profile:
    written = read_yaml(url)
    # These lines are the shell's, and so is their ${...}.
    for_shell = {"setup": written.pop("setup")} if "setup" in written else {}
    values = for_shell | resolve(written, overrides, url)
    # A list whose entries are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None}
    if (schema := _PROFILES.get(str(values.get("scheduler")))) is None:
        raise UserError(f"{url}: scheduler must be ray, slurm or kuberay. Start from a profile in cluster/.")
    return validate(schema, values, url)
