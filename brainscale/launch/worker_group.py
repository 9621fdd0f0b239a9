"""One start of a group of ranks under Ray Train. Import this only after `RayRuntime.start`."""

import logging
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray import cloudpickle
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig, RunConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from brainscale.errors import BrainscaleError, StorageError, UserError
from brainscale.launch.mailbox import Mailbox
from brainscale.runtime import ray_runtime, ray_workers
from brainscale.training.logs import RankLog, last_lines, read_all

if TYPE_CHECKING:
    from brainscale.training.ranks import Ranks

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_FETCH_SECONDS = 30
# Longer than Ray takes to confirm a process's death, and Ray Train to ask again.
_DEATH_NOTICE_SECONDS = 8


class _OwnRendezvous(Backend):
    """Ray's torch back end opens a TCPStore, which listens on every interface and looks its peers up in the
    DNS. The workers meet by `_rendezvous` instead."""

    share_cuda_visible_devices = True


class _OwnRendezvousConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _OwnRendezvous


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the one that starts a process for Ray Data, which no rank reads from."""
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if type(each).__name__ != "DatasetsCallback"]


def _post(mailbox: Any, kind: str, content: Any) -> Any:
    """The message is pickled, or the mailbox would have to import what the ranks do."""
    return mailbox.post.remote(pickle.dumps((kind, content)))


class RemoteMonitor(logging.Handler):
    """Sends rank 0's steps and messages to the command, without making the loop wait for an answer."""

    def __init__(self, mailbox: Any, rank: int, own_log: RankLog) -> None:
        super().__init__()
        self.own_log = own_log
        self._mailbox = mailbox
        self._rank = rank
        if rank == 0:
            logging.getLogger("brainscale").addHandler(self)
            self._stop: Future[None] = mailbox.stop_requested.remote().future()

    def emit(self, record: logging.LogRecord) -> None:
        self.post("log", (record.levelno, record.getMessage()))

    def post(self, kind: str, content: Any) -> None:
        _post(self._mailbox, kind, content)

    def report(self, *step: Any) -> None:
        if self._rank == 0:
            self.post("step", step)

    def stop_requested(self) -> bool:
        return self._rank == 0 and self._stop.done()


@dataclass(frozen=True)
class Member:
    """A rank that has started."""

    rank: int
    node: str
    address: str
    log: RankLog


@dataclass(frozen=True)
class WorkerGroup:
    task: Callable[["Ranks", RemoteMonitor], None]  # what each rank does, once all have met
    size: int
    needs: ray_workers.Resources  # of each rank
    patience: float  # the seconds that a rank waits for the others to start
    folder: Path  # temporary, and on the command's node
    logs: str | None = None  # how the URL of each rank's log starts
    threads: int | None = None
    groups: int = 1  # how many like it share the cluster
    one_per_node: bool = False

    def run(self, receive: Callable[[str, Any], None], stop_requested: Callable[[], bool]) -> str | None:
        """Passes on the ranks' messages until they end. Returns why they failed, or None if they did not.

        A rank's BrainscaleError is raised instead, because another start would only repeat it.
        """
        here = ray_workers.on_node(ray.get_runtime_context().get_node_id())
        mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote()
        failures: list[Exception] = []

        def attempt() -> None:
            try:
                _fit(self, mailbox)
            except Exception as error:
                failures.append(error)

        # Off the main thread, Ray Train leaves Ctrl-C to us.
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        members: dict[int, Member] = {}
        raised: dict[int, BrainscaleError | None] = {}  # by rank, in order of time
        running = True
        while running:
            thread.join(_POLL_SECONDS)
            running = thread.is_alive()
            for message in ray.get(mailbox.collect.remote(stop_requested())):
                kind, content = pickle.loads(message)
                if kind == "started":
                    members[content.rank] = content
                elif kind == "raised":
                    raised.update(content)
                receive(kind, content)
        ray.kill(mailbox)
        return _explain(failures[0], members, raised) if failures else None


def _fit(group: WorkerGroup, mailbox: Any) -> None:
    name = f"attempt-{uuid.uuid4().hex}"
    gpus = "GPU" in group.needs
    # GPUs of one node talk fastest. CPU workers use more cores than they reserve.
    placement = "PACK" if gpus else "SPREAD"
    _Trainer(
        _be_rank,
        train_loop_config={
            # Pickled, or Ray Train's controller would import torch to pass it on.
            "group": cloudpickle.dumps(group),
            "name": name,
            "mailbox": mailbox,
            "meeting_file": None if ray_runtime.cluster() else str(group.folder / f"{name}.rendezvous"),
        },
        backend_config=_OwnRendezvousConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=group.size,
            use_gpu=gpus,
            resources_per_worker=group.needs,
            placement_strategy="STRICT_SPREAD" if group.one_per_node else placement,
        ),
        run_config=RunConfig(  # type: ignore[arg-type]  # Ray annotates it with the class of Train v1
            name=name,
            # Only Ray Train's controller, on this node, writes there: the workers report no checkpoints.
            storage_path=str(group.folder / "train"),
            # By default it repeats a failed start for ever, in silence and with as many workers.
            failure_config=FailureConfig(controller_failure_limit=0),
        ),
    ).fit()


def _be_rank(config: dict[str, Any]) -> None:
    group: WorkerGroup = pickle.loads(config["group"])
    mailbox = config["mailbox"]
    rank = ray.train.get_context().get_world_rank()
    runtime = ray.get_runtime_context()
    # Among Ray's own logs, so that it is cleared away with them.
    path = Path(runtime.get_temp_dir(), runtime.get_session_name(), "logs", f"{config['name']}-{rank}.log")
    own_log = RankLog(str(path), group.logs and f"{group.logs}-rank-{rank}.log")
    member = Member(rank, runtime.get_node_id(), ray.util.get_node_ip_address(), own_log)
    with own_log.capturing():
        _post(mailbox, "started", member)
        # Not `print`, which Ray Train would repeat in a log line.
        os.write(1, f"Rank {rank} of {group.size} is process {os.getpid()} on {member.address}\n".encode())
        try:
            from brainscale.training.ranks import join_ranks  # which loads torch

            monitor = RemoteMonitor(mailbox, rank, own_log)
            gpu = _own_gpu() if "GPU" in group.needs else None
            _await_others(mailbox, rank, group)
            store = _rendezvous(config, rank, group.size)
            threads = group.threads or _own_cores(group, member.node)
            group.task(join_ranks(gpu, threads, store=store, rank=rank, world_size=group.size), monitor)
        except Exception as error:
            # Posted before the other ranks lose their connection, so that the cause is what is reported.
            known = error if isinstance(error, BrainscaleError) else None
            ray.get(_post(mailbox, "raised", {rank: known}))
            if not known and group.size > 1:
                # If a peer's death caused this, Ray Train must learn of that first, or this rank is blamed.
                time.sleep(_DEATH_NOTICE_SECONDS)
            raise
    ray.get(_post(mailbox, "done", None))  # so that earlier messages have arrived


def _await_others(mailbox: Any, rank: int, group: WorkerGroup) -> None:
    """One may hang in its imports or its GPU's driver, before the watchdog runs. torch would not name it."""
    missing = ray.get(mailbox.arrive.remote(rank, group.size, group.patience))
    if missing:
        names = " and ".join(f"rank {each}" for each in missing)
        raise TimeoutError(
            f"Rank {rank} has waited {group.patience:.0f} s for the others to start, and {names} did not "
            "arrive. If it is only slow, raise compute.collective_seconds."
        )


def _rendezvous(config: dict[str, Any], rank: int, size: int) -> Any:
    """A file on one machine. On a cluster, a port on rank 0's node, which the mailbox makes known."""
    from torch.distributed import FileStore, TCPStore

    from brainscale.training.ranks import host_store, stay_on_loopback, use_interface_of

    if config["meeting_file"]:
        stay_on_loopback()
        return FileStore(config["meeting_file"], size)
    address = ray.util.get_node_ip_address()
    use_interface_of(address)
    if rank == 0:
        return host_store(address, size, config["mailbox"].announce.remote)
    host, port = ray.get(config["mailbox"].meeting_place.remote())
    return TCPStore(host, port, size)


def _own_cores(group: WorkerGroup, node_id: str) -> int:
    """The node's cores, divided among its GPUs or its workers."""
    nodes = ray_workers.nodes()
    node = nodes.get(node_id)
    if node is None:  # it has begun to drain
        return 1
    if "GPU" in group.needs:
        return max(1, int(node["CPU"] / node["GPU"]))
    working_nodes = sum("CPU" in each for each in nodes.values())
    on_average = group.groups * group.size / working_nodes
    return max(1, int(node["CPU"] / max(on_average, ray.train.get_context().get_local_world_size())))


def _own_gpu() -> int:
    import torch

    if not torch.cuda.is_available():
        raise UserError(
            f"torch sees no GPU on the node {ray.util.get_node_ip_address()}. Check its driver and that "
            "torch is a CUDA build, or use compute.device: cpu."
        )
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(ray.get_gpu_ids()[0]))


def _fetch_logs(members: dict[int, Member]) -> dict[int, str]:
    """From the nodes that still answer. They have what a rank wrote up to its death."""
    alive = ray_workers.nodes()
    read = ray.remote(num_cpus=0, max_retries=0)(read_all)
    answers = [
        read.options(label_selector=ray_workers.on_node(node)).remote(
            {rank: member.log for rank, member in members.items() if member.node == node}
        )
        for node in {member.node for member in members.values()} & alive.keys()
    ]
    texts: dict[int, str] = {}
    deadline = time.monotonic() + _FETCH_SECONDS
    for answer in answers:
        try:
            texts |= ray.get(answer, timeout=max(0, deadline - time.monotonic()))
        except ray.exceptions.RayError:
            ray.cancel(answer)
    return texts


def _explain(
    failure: Exception, members: dict[int, Member], raised: dict[int, BrainscaleError | None]
) -> str:
    """Saves the ranks' logs, and names the rank that failed first. The others only lost their peer."""
    known = next(filter(None, raised.values()), None)
    texts = {} if isinstance(known, StorageError) else _fetch_logs(members)
    with suppress(BrainscaleError):
        for rank, text in texts.items():
            members[rank].log.save(text)
    if known:
        raise known
    died = [rank for rank in getattr(failure, "worker_failures", {}) if rank not in raised]
    # A peer's error may reach Ray Train before Ray knows that a node is gone.
    silent = [rank for rank in members if rank not in texts and rank not in raised]
    failed = [rank for rank in (*died, *silent, *raised) if rank in members]
    if not failed:
        return str(failure).strip()
    rank = failed[0]
    member = members[rank]
    event = "raised an error" if rank in raised else "died" if rank in texts else "was lost with its node"
    lines = last_lines(texts.get(rank) or member.log.saved())
    where = f" in {member.log.url}" if member.log.url else ""
    heading = f"Rank {rank} on {member.address} {event}." + f" Its last lines{where}:" * bool(lines)
    return "\n    ".join([heading, *lines])
