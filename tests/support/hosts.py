"""Hosts of the test's own: network, mount and process namespaces, with no route to anywhere else."""

import ctypes
import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest


def require(*programs):
    for program in ("unshare", "nsenter", "ip", *programs):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make namespaces")


def until(condition, seconds=300, pause=0.2, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(pause)
    return result


def join_network(namespace):
    """Moves the calling thread alone."""
    with open(namespace) as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


class Host:
    """All its processes end with it, and with this process."""

    def __init__(self):
        namespaces = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # bash, as process 1, reaps the orphans.
        first = ["bash", "-c", "ip link set lo up && echo && read"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, *first],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._holder.stdout.readline()
        (self._first,) = psutil.Process(self._holder.pid).children()
        self.prefix = ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--pid", "--"]
        self.network = f"/proc/{self._first.pid}/ns/net"
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._first.kill()
        for process in (*self._started, self._holder):
            process.wait()

    def run(self, *command, check=True, **options):
        result = subprocess.run(
            [*self.prefix, *map(str, command)], capture_output=True, text=True, timeout=500, **options
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start(self, *command, log, **options):
        with open(log, "a") as file:
            self._started.append(
                subprocess.Popen([*self.prefix, *map(str, command)], stdout=file, stderr=file, **options)
            )

    def path(self, path):
        """Where this process finds a file of the host."""
        return Path(f"/proc/{self._first.pid}/root{path}")

    def processes(self):
        """Those that `start` started, their descendants, and the orphans."""
        found = []
        for process in (*self._started, self._first):
            with suppress(psutil.NoSuchProcess):
                found += psutil.Process(process.pid).children(recursive=True)
        return found

    def find(self, text):
        """The first of them with this text in its command line."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if text in " ".join(process.cmdline()):
                    return process
        return None

    def be_switch(self, address):
        self.run(
            "sh", "-ec", f"ip link add lan type bridge; ip addr add {address}/24 dev lan; ip link set lan up"
        )

    def plug_into(self, switch, address):
        port = f"port{address.rpartition('.')[2]}"
        # Process ids are those of this namespace, so only the network is entered.
        network = ["nsenter", f"--target={switch._first.pid}", "--net"]
        pair = f"ip link add {port} type veth peer name lan0 netns {self._first.pid}"
        subprocess.run([*network, *pair.split()], check=True)
        switch.run("sh", "-ec", f"ip link set {port} master lan; ip link set {port} up")
        self.run("sh", "-ec", f"ip addr add {address}/24 dev lan0; ip link set lan0 up")
        self._switch, self._port = switch, port

    @contextmanager
    def _port_set(self, setting, reverse):
        self._switch.run("ip", "link", "set", self._port, *setting.split())
        yield
        self._switch.run("ip", "link", "set", self._port, *reverse.split())

    def unplugged(self):
        """The switch drops this host's packets, and tells neither end."""
        return self._port_set("nomaster", "master lan")

    def unplug_for_good(self):
        """Tells no peer, and frees the port for another host with the same address."""
        self._switch.run("ip", "link", "delete", self._port)

    def isolated(self):
        """The same, but only for packets between hosts that are both isolated."""
        return self._port_set("type bridge_slave isolated on", "type bridge_slave isolated off")

    def socket(self):
        """One that belongs to this host's network."""

        def make():
            join_network(self.network)
            return socket.socket()

        with ThreadPoolExecutor(1) as own_thread:
            return own_thread.submit(make).result()

    def listens(self, address, port):
        with self.socket() as probe:
            return probe.connect_ex((address, port)) == 0

    @contextmanager
    def relay(self, address, port):
        """Offers a port of this process's loopback at the host's address."""

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as upstream:
                    other = {self.request: upstream, upstream: self.request}
                    for end in other:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    while data := (end := select.select(list(other), [], [])[0][0]).recv(2**16):
                        other[end].sendall(data)

        with socketserver.ThreadingTCPServer((address, port), Handler, bind_and_activate=False) as server:
            server.socket.close()
            server.socket, server.daemon_threads, server.request_queue_size = self.socket(), True, 128
            server.server_bind()
            server.server_activate()
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield
            server.shutdown()


@contextmanager
def frozen(worker):
    """Holds a run back, so that it neither finishes nor takes CPU time while the test acts."""
    over = threading.Event()

    def hold():
        with suppress(psutil.NoSuchProcess):
            while not over.wait(5):  # Ray gives up a process that has been silent for a minute
                worker.resume()
                time.sleep(0.1)
                worker.suspend()
            worker.resume()

    worker.suspend()
    holder = threading.Thread(target=hold, daemon=True)
    holder.start()
    try:
        yield
    finally:
        over.set()
        holder.join()


def neutral_environment():
    """Without this machine's proxies, or the loopback interface that a job in this process has chosen."""
    ours = ("_proxy", "_socket_ifname")
    return {name: value for name, value in os.environ.items() if not name.lower().endswith(ours)}
