"""A job on a running Ray cluster, through its Jobs API."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

import yaml

import brainscale
from brainscale.config.profile import RayProfile
from brainscale.launch.job_request import ENTRY, VARIABLE, Request
from brainscale.launch.scheduler import ScheduledJob, SchedulerError, State

# Ray kills a job this many seconds after `ray job stop`. Its own 3 are too few for a checkpoint.
STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
_TIMEOUTS = (10, 120)  # to connect, and to answer


@cache
def _client(address: str) -> Any:
    # In this mode the client refuses a cluster that asks for no token.
    os.environ["RAY_AUTH_MODE"] = "token"
    # Ray would prefer these to the address that it is given.
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            options.setdefault("timeout", _TIMEOUTS)
            return super()._do_request(*arguments, **options)

    for name in ("ray", "ray.dashboard.modules.dashboard_sdk"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return Client(address)


@contextmanager
def _talking_to(address: str) -> Iterator[Any]:
    try:
        yield _client(address)
    except Exception as error:  # Ray's, requests' and the standard library's
        from ray.exceptions import AuthenticationError

        if isinstance(error, AuthenticationError):
            raise SchedulerError(
                f"address: the token for {address} is missing or refused. Put the cluster's token in "
                "RAY_AUTH_TOKEN or ~/.ray/auth_token. The cluster must run with RAY_AUTH_MODE=token."
            ) from error
        cause = str(error).strip().splitlines()[-1].rstrip(".") if str(error) else type(error).__name__
        raise SchedulerError(f"address: {cause}. Check that {address} is the cluster's dashboard.") from error


def _submission(request: Request, profile: RayProfile) -> dict[str, Any]:
    variables = {VARIABLE: request.encode(), STOP_WAIT: str(profile.grace)}
    environment: dict[str, Any] = {"env_vars": profile.env | variables}
    if profile.send_code:
        environment |= {"py_modules": [str(Path(brainscale.__file__).parent)], "excludes": ["__pycache__"]}
    entrypoint = " ".join(["exec", "python", *ENTRY])
    return {"submission_id": request.name, "entrypoint": entrypoint, "runtime_env": environment}


class RayJob(ScheduledJob):
    route = "address"

    address: str

    @classmethod
    def render(cls, request: Request, profile: RayProfile) -> str:
        sent = {"address": profile.address, **_submission(request, profile)}
        return yaml.safe_dump(sent, sort_keys=False, allow_unicode=True)

    @classmethod
    def submit(cls, request: Request, profile: RayProfile) -> Self:
        with _talking_to(profile.address) as client:
            client.submit_job(**_submission(request, profile))
        return cls(name=request.name, address=profile.address)

    @property
    def title(self) -> str:
        return f"Ray job {self.name}"

    def state(self) -> State:
        with _talking_to(self.address) as client:
            job = client.get_job_info(self.name)
        # After an exit code, Ray's message only repeats the log.
        explains = job.status in ("PENDING", "FAILED") and job.driver_exit_code is None
        reason = " ".join((job.message or "").split()) if explains else ""
        return State(job.status.value, job.status.is_terminal(), job.driver_exit_code, reason)

    def log(self) -> str:
        with _talking_to(self.address) as client:
            return client.get_job_logs(self.name)

    def cancel(self) -> None:
        with _talking_to(self.address) as client:
            client.stop_job(self.name)
