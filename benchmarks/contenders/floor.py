"""The floor: a bare loop per core trains its share of the clients. Nothing is sent or merged."""

import multiprocessing
import os
import sys
import time

from contenders import plain
from harness import tell


def seconds_per_client(folder: str, model: str, count: int, barrier) -> float:
    state = {name: tensor.clone() for name, tensor in plain.network(model).state_dict().items()}
    for client in range(plain.SAMPLED):
        plain.train(state, client, folder, model)
    barrier.wait()
    started = time.perf_counter()
    for client in range(count):
        plain.train(state, client % plain.CLIENTS, folder, model)
    return (time.perf_counter() - started) / count


if __name__ == "__main__":
    cores = min(len(os.sched_getaffinity(0)), plain.SAMPLED)
    each = -(-plain.SAMPLED // cores)
    with multiprocessing.Manager() as manager, multiprocessing.Pool(cores) as pool:
        work = (*sys.argv[1:3], int(sys.argv[3]) * each, manager.Barrier(cores))
        tell(round=each * max(pool.starmap(seconds_per_client, [work] * cores)))
