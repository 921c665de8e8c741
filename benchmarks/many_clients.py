"""What 1,000 connected clients cost a deployed server while idle, and rounds of 100 of them."""

import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import status
from parties import TIMEOUT_SECONDS, Parties

CLIENTS, SAMPLED, PROCESSES, IDLE_SECONDS = 1000, 100, 2, 60
# The run waits for one more member, which joins when the idle time is over.
SCENARIO = f"""
rounds = 5
[data]
partition = "iid"
[federation]
clients = {CLIENTS + 1}
per_round = {SAMPLED}
[strategy]
name = "fedavg"
"""


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
    parties = Parties(Path(folder), SCENARIO)
    server = running.enter_context(parties.serving("run"))
    last, *others = parties.clients
    for start in range(PROCESSES):
        running.enter_context(parties.swarm(others[start::PROCESSES]))
    parties.await_line(f"({CLIENTS} of {CLIENTS + 1} connected)", server)
    before = processor_seconds(server.pid)
    time.sleep(IDLE_SECONDS)
    share = (processor_seconds(server.pid) - before) / IDLE_SECONDS
    threads, megabytes = status("Threads", server.pid), status("VmRSS", server.pid) / 1024
    print(f"{CLIENTS:,} idle clients: {share:.1%} of a core, {threads} threads, {megabytes:.0f} MB")
    running.enter_context(parties.swarm([last]))
    server.wait(TIMEOUT_SECONDS)
    seconds = statistics.median(record["seconds"] for record in parties.records("run", SAMPLED))
    lost = parties.log.read_text().count(" is lost")
    print(f"A round of {SAMPLED} takes {seconds:.2f} s. {lost} clients were lost.")
