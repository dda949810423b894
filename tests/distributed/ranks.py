"""Real processes on loopback, started once, that run one function of a test module after another."""

import datetime
import faulthandler
import multiprocessing.connection
import os
import sys
import traceback

import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=120)


def _serve(rank, count, backend, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    faulthandler.enable()
    dist.init_process_group(backend, store=dist.FileStore(store, count), rank=rank, world_size=count, timeout=TIMEOUT)
    while job := connection.recv():
        function, *arguments = job
        torch.manual_seed(0)
        try:
            function(*arguments)
            connection.send(None)
        except BaseException:  # noqa: BLE001  # pytest's own failures are not Exceptions
            connection.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self, count, folders, backend="gloo"):
        self.count, self.folders, self.backend = count, folders, backend
        self.processes = {}

    def run(self, function, *arguments):
        """Calls the function on every rank, and fails if it raises on any."""
        if not self.processes:
            self._start()
        for connection in self.processes:
            connection.send((function, *arguments))
        waiting = list(self.processes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 3 * TIMEOUT.total_seconds())
            try:
                failure = ready[0].recv() if ready else "the ranks hang"
            except EOFError:
                failure = "a rank died"
            if failure:
                self.stop()  # the others may be stuck in a collective
                raise AssertionError(failure)
            waiting.remove(ready[0])

    def _start(self):
        context, store = multiprocessing.get_context("forkserver"), str(self.folders.mktemp("ranks") / "store")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"])
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            self.processes[ours] = context.Process(target=_serve, args=(rank, self.count, self.backend, store, theirs))
            self.processes[ours].start()
            theirs.close()

    def stop(self):
        for process in self.processes.values():
            process.kill()
            process.join()
        self.processes = {}
