"""Each run has forked processes of its own, so it can be killed, and imports nothing again."""

import gc
import multiprocessing
import os
import pickle
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist


class Killed(Exception):
    pass


def die():
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def die_inside_a_file(size):
    """The kernel kills the process when it next writes past that many bytes."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _as_rank(rank, size, folder, function):
    gc.freeze()  # Accelerate collects, which would take half of a run's time.
    if size > 1:
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    warnings.filterwarnings("error", "optstate: ")
    try:
        result = function()
        if size > 1:
            dist.barrier()
    except BaseException as error:
        traceback.print_exc()
        result = error
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)


def on_ranks(size, function, timeout=300):
    """Each rank's result. It raises what a rank raised, and optstate's warnings too."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=_as_rank, args=(i, size, folder, function)) for i in range(size)
        ]
        for rank in ranks:
            rank.start()
        try:
            for rank in ranks:
                rank.join(timeout)
                assert rank.exitcode is not None, "it hangs"
        finally:
            for rank in ranks:
                rank.kill()
        if signals := [-rank.exitcode for rank in ranks if rank.exitcode < 0]:
            raise Killed(signal.Signals(signals[0]).name)
        results = [pickle.loads(Path(folder, str(i)).read_bytes()) for i in range(size)]
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def alone(function):
    return on_ranks(1, function)[0]


def with_warnings(function):
    """Makes it return its result and optstate's warnings."""

    def recording():
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "optstate: ")
            result = function()
        texts = (str(warning.message) for warning in caught)
        return result, [text for text in texts if text.startswith("optstate: ")]

    return recording
