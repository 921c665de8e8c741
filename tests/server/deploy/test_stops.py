"""Wherever a server is stopped, it says so in one line, and its log verifies after a resume."""

import errno
import itertools
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from cryptography import x509

from fedthorn.core import files
from fedthorn.core.audit import chain
from fedthorn.core.kits.certificates import create_authority, issue_certificate
from fedthorn.server.deploy import audit_log
from fedthorn.server.deploy.audit_log import AuditLog
from tests.support.parties import ENDLESS, Federation, fedthorn
from tests.support.toys import LONG, free_port

CA = create_authority("stops")
ROOT = x509.load_pem_x509_certificate(CA.certificate_pem)
LAST_WORDS = "stopped; to go on, run the same command with --resume"
SCENARIO = {
    "rounds": ENDLESS,
    "data": {"partition": "iid"},
    "federation": {"clients": 2},
    "strategy": {"name": "fedavg"},
    "train": {"steps": 1},
}


@contextmanager
def interrupted(at):
    """Ctrl-C at that line of those that write the log. The list holds one if it came to that."""
    lines, hit = itertools.count(), []

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (audit_log.__file__, files.__file__):
            return None
        # The line of a `with` is traced again before `__exit__`, where no signal is handled.
        if event == "line" and frame.f_lineno >= seen.get(frame, 0) and next(lines) == at:
            hit.append(at)
            raise KeyboardInterrupt
        seen[frame] = frame.f_lineno
        return trace

    seen, before = {}, sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            yield hit
    finally:
        sys.settrace(before)


def renewed(file):
    return AuditLog(file, issue_certificate(CA, ["127.0.0.1"]))


def whole_run(log, heads):
    log.witness("joined", {"id": 0})
    log.start({})
    log.note(chain.ROUND, {"round": 1})
    heads.append(log.head)
    log.note(chain.CLOSE, {})


def check_resumed(file, heads):
    whole_run(renewed(file), heads)
    entries = list(chain.read_entries(file, ROOT))
    assert [one.kind for one in entries[-4:]] == ["start", "joined", "round", "close"]
    assert set(heads) <= {one.sha256 for one in entries}
    assert ("close", "stopped") not in itertools.pairwise(one.kind for one in entries)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_stop_at_any_line_and_a_second_in_the_unwinding_leave_the_chain_whole(
    tmp_path, is_resumed
):
    for first in itertools.count():
        file, heads = tmp_path / f"{first}.jsonl", []
        if is_resumed:
            whole_run(renewed(file), heads)
        log = renewed(file)
        with interrupted(first) as hit:
            whole_run(log, heads)
        with interrupted(first * 7 % 90):
            log.witness(chain.STOPPED, {})
        log.witness("left", {"id": 0})
        check_resumed(file, heads)
        if not hit:
            break
    assert first > 100


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_in_any_entry_leaves_the_chain_whole(tmp_path):
    whole_run(renewed(tmp_path / "whole"), [])
    for size in range(0, (tmp_path / "whole").stat().st_size - 40, 23):
        file, heads = tmp_path / f"{size}.jsonl", []
        log = renewed(file)
        with pytest.raises(OSError, match=f"^cannot write {file}: "), room_for(size):
            whole_run(log, heads)
        log.witness(chain.STOPPED, {})
        check_resumed(file, heads)


def test_a_failed_write_names_its_file_and_leaves_only_the_old_one(tmp_path):
    files.replace_file(file := tmp_path / "model", b"old")
    with pytest.raises(OSError) as failure, room_for(5):
        files.replace_file(file, b"new and longer")
    assert str(failure.value) == f"cannot write {file}: {os.strerror(errno.EFBIG)}"
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [b"old"]


def test_the_last_line_is_found_whatever_its_length(tmp_path):
    rng, file = random.Random(0), tmp_path / "lines"
    for _ in range(200):
        sizes = rng.choices([0, 1, 4094, 4095, 4096, 30_000], k=rng.randint(1, 4))
        *lines, remains = [bytes([65 + n]) * size for n, size in enumerate(sizes)]
        file.write_bytes(b"\n".join([*lines, remains]))
        assert files.last_line(file) == (lines[-1] if lines else None)
        files.append_line(file, b"new")
        assert file.read_bytes().split(b"\n") == [*lines, b"new", b""]


KILL = "os.kill(os.getpid(), signal.SIGTERM)"


@pytest.mark.system
@pytest.mark.parametrize(
    "body",
    [
        f"try: {KILL}\n    except BaseException: raise ValueError('what a library made of it')",
        f"try: {KILL}\n    finally: {KILL}",
        f"type('Dying', (), {{'__del__': lambda self: {KILL}}})()",
        f"try: {KILL}\n    except BaseException: signal.alarm(min(1, signal.alarm(0)))",
    ],
    ids=["turned", "twice", "unraisable", "swallowed"],
)
def test_a_signal_ends_in_one_line_whatever_becomes_of_its_exception(body):
    program = "import os, signal, time\nfrom fedthorn.cli.stopping import stoppable\n"
    program += f"with stoppable(lambda: 'stopped'):\n    {body}\n    time.sleep({LONG})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=LONG / 2)
    assert (done.returncode, done.stderr) == (143, b"stopped\n")


def check_stopped(server, number, may_be_starting=False):
    server.send_signal(number)
    server.ends_with(-number if number == signal.SIGKILL else 128 + number)
    if number != signal.SIGKILL and not (may_be_starting and server.said == "stopped\n"):
        assert server.said.rstrip().endswith(LAST_WORDS) and "Error" not in server.said, server.said


@pytest.mark.slow
@pytest.mark.system
@pytest.mark.parametrize(
    ("number", "stops"), [(signal.SIGTERM, 200), (signal.SIGINT, 20), (signal.SIGKILL, 20)]
)
def test_signals_at_random_moments_leave_a_log_that_verifies(tmp_path, number, stops):
    rng, in_rounds = random.Random(number), 0
    with Federation(tmp_path, SCENARIO, f"127.0.0.1:{free_port()}") as federation:
        folders = [tmp_path / f"site-{n}" for n in range(2)]
        sites = [federation.client(n, "--out", out) for n, out in enumerate(folders)]
        for _ in range(stops):
            server, before = federation.server("--resume"), federation.rounds_done()
            server.wait_for(lambda server=server: server.catches(signal.SIGTERM))
            if (moment := rng.random()) < 0.8:
                federation.go_on(server, 1)
            elif moment < 0.9:
                server.wait_for("listening")
            time.sleep(rng.uniform(0, 0.2))
            check_stopped(server, number, may_be_starting=moment >= 0.9)
            in_rounds += federation.rounds_done() > before
        federation.finish()
        for site, folder in zip(sites, folders, strict=True):
            site.ends_with(0)
            kit = federation.kits / "client-0"
            assert "Verified" in fedthorn(
                "verify", federation.run.path, "--kit", kit, "--site", folder
            )
    events = [json.loads(line)["event"] for line in federation.run.audit_file.open()]
    print(f"{in_rounds} of {stops} in rounds;", {one: events.count(one) for one in set(events)})
    assert in_rounds > stops / 2 and not list(federation.run.path.glob(".*.partial"))
