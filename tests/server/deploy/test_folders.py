"""A site's folder holds one run, and no folder gives a secret to another user."""

import atexit
import resource
import shutil
import signal
import stat
from datetime import UTC, datetime, timedelta

import pytest

from fedthorn import api
from fedthorn.client.deploy.site_folder import SiteFolder
from fedthorn.core.audit.chain import run_id_of
from fedthorn.core.audit.receipts import Receipt, read_receipts
from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.errors import Halt, InputError
from fedthorn.core.files import make_private_folder
from fedthorn.core.kits.kit import Kit
from tests.server.deploy.test_stops import SCENARIO, check_stopped
from tests.support.parties import Federation, fedthorn
from tests.support.toys import free_port

pytestmark = pytest.mark.system


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(folder):
    return {one.name: one.read_bytes() for one in folder.glob("[!.]*")}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """Stopped, finished, and made longer with a new key, in folders that were open to all."""
    folder = tmp_path_factory.mktemp("folders")
    for name in ("run", "site-0"):
        (folder / name).mkdir()
        (folder / name).chmod(0o755)
    with Federation(folder, SCENARIO, f"127.0.0.1:{free_port()}") as federation:

        def sites():
            return [federation.client(n, "--out", folder / f"site-{n}") for n in range(2)]

        first, server = sites(), federation.server()
        federation.go_on(server)
        federation.twin = federation.client(0, "--out", folder / "site-0")
        federation.twin.wait()
        check_stopped(server, signal.SIGTERM)
        federation.finish()
        for site in first:
            site.ends_with(0)
        fedthorn("kits", "rekey", federation.kits, "client-0")
        again = sites()
        federation.finish()
        for site in again:
            site.ends_with(0)
        yield federation


@pytest.fixture
def site(done, tmp_path):
    return shutil.copytree(done.folder / "site-0", tmp_path / "site")


def kit_of(federation, number=0):
    return Kit.open(federation.kits / f"client-{number}", "client")


def test_a_folder_goes_through_a_stop_a_new_key_and_more_rounds(done, site):
    said = fedthorn("verify", done.run.path, "--kit", done.kits / "client-1", "--site", site)
    assert "Resumes: 2." in said and f"signed after round {done.rounds_done()}." in said


def test_a_second_process_in_the_folder_is_refused(done):
    done.twin.ends_with(2)
    assert "another client is running in" in done.twin.said


def test_a_new_run_of_the_same_kits_is_refused_as_the_site_joins(done, site, tmp_path):
    before = contents(site)
    server = done.server("--out", tmp_path / "second")  # which still waits for the other site
    (client := done.client(0, "--out", site)).ends_with(2)
    server.kill()
    assert f"{site} holds the receipts of another run" in client.said
    assert contents(site) == before


def test_a_device_goes_on_with_its_run_and_refuses_the_next(tmp_path):
    federation = {"clients": 1, "assistants": 1}
    strategy = {"name": "fedta", "assistant_rule": "fedavg", "server_rule": "fedavg"}
    scenario = SCENARIO | {"rounds": 1, "federation": federation, "strategy": strategy}
    address, site = f"--assistant-address=127.0.0.1:{free_port()}", tmp_path / "site"
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}", address) as tiers:
        for options in ([], ["--resume", "--set", "rounds=2"]):
            for party in (
                tiers.server(*options),
                tiers.assistant(0),
                tiers.client(0, "--out", site),
            ):
                party.ends_with(0)
        before = contents(site)
        tiers.server("--out", tmp_path / "second"), tiers.assistant(0)
        (device := tiers.client(0, "--out", site)).ends_with(2)
    assert "another run" in device.said and contents(site) == before


def test_a_stop_while_the_server_waits_for_a_late_site_leaves_a_finished_log(done, tmp_path):
    run = shutil.copytree(done.run.path, tmp_path / "run")
    options = ["--set", f"rounds={done.rounds_done()}", "--set", "federation.linger=100"]
    server = done.server("--out", run, "--resume", *options)
    server.wait_for("to get the model")
    check_stopped(server, signal.SIGTERM)
    assert "Verified" in fedthorn("verify", run, "--kit", done.kits / "server")


def test_another_sites_or_federations_kit_is_refused(done, site, tmp_path):
    before, other = contents(site), Federation(tmp_path, SCENARIO, "127.0.0.1:1")
    for kit, cause in ((kit_of(done, 1), "another site"), (kit_of(other), "another federation")):
        with pytest.raises(InputError, match=cause):
            SiteFolder.open(site, kit)
    assert contents(site) == before


def run_begun(time):
    return run_id_of(f'{{"time": "{time.isoformat()}"}}'.encode())


def test_a_folder_is_free_until_its_first_receipt_and_then_also_in_that_process(done, tmp_path):
    folder = SiteFolder.open(tmp_path, kit_of(done))
    for run in ("a", "b"):
        folder.enter_run(run)
        folder.enter_round(1)
    Receipt(site=0, round=1).write(tmp_path)
    with pytest.raises(InputError, match="another run"):
        folder.enter_run("a")


def test_a_folder_of_the_last_release_tells_a_new_run_by_its_time_or_its_round(done, site):
    (site / "site.json").unlink()
    folder, last = SiteFolder.open(site, kit_of(done)), read_receipts(site)[-1].round
    with pytest.raises(InputError, match="another run"):
        folder.enter_run(run_begun(datetime.now(UTC) + timedelta(minutes=6)))
    folder.enter_run(run_id_of(done.run.audit_file.read_bytes().splitlines()[0]))
    with pytest.raises(Halt, match="another run"):
        folder.enter_round(last - 1)
    folder.enter_round(last)
    assert contents(site) == contents(done.folder / "site-0")


def little_room():
    """Until the command ends, when a measure of coverage needs room for its file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    atexit.register(resource.setrlimit, resource.RLIMIT_FSIZE, before)


def test_a_site_that_has_no_room_for_a_receipt_stops_before_it_trains(done, tmp_path):
    server, other = done.server("--out", tmp_path / "run"), done.client(1)
    (client := done.client(0, "--out", tmp_path / "site", prepare=little_room)).ends_with(1)
    server.kill(), other.kill()
    assert f"cannot write {tmp_path / 'site'}: " in client.said.splitlines()[-1]
    assert "could not answer" not in client.said and not read_receipts(tmp_path / "site")


@pytest.mark.parametrize("command", ["purify", "verify"])
def test_a_sites_folder_is_not_taken_for_a_run(done, site, tmp_path, command):
    options = {"purify": ["--out", tmp_path / "pure"], "verify": ["--kit", done.kits / "client-0"]}
    with pytest.raises(InputError, match="is a site's folder"):
        fedthorn(command, site, *options[command])


def test_only_the_owner_can_read_the_folders_and_only_one_file_has_the_seed(done):
    pure = api.purify(done.run.path, out=done.folder / "pure", steps=1, max_cost=100).folder
    folders = [done.run.path, pure, done.folder / "site-0", done.folder / "site-1"]
    assert {mode(one) for one in folders} == {0o700}
    assert {mode(one) for folder in folders for one in folder.glob("[!.]*")} == {0o600}
    seed = str(read_toml(done.run.scenario_file)["server_seed"]).encode()
    holders = {one for one in done.folder.rglob("*") if one.is_file() and seed in one.read_bytes()}
    assert holders == {one / "scenario.toml" for one in (done.run.path, pure, done.kits / "server")}


def test_a_simulation_takes_no_sites_folder_and_keeps_the_secret_seed(done, site, tmp_path):
    options = {"engine": "local", "progress": False, "resume": True}
    with pytest.raises(InputError, match="is a site's folder"):
        api.simulate(out=site, **options)
    scenario = SCENARIO | {"rounds": 1, "server_seed": 123456}
    run = api.simulate(scenario, out=tmp_path / "run", **options).folder
    assert (mode(run), mode(run / "scenario.toml")) == (0o700, 0o600)
    with pytest.raises(InputError, match="server_seed") as refusal:
        api.simulate(scenario | {"server_seed": 654321}, out=run, **options)
    assert "123456" not in str(refusal.value) and "654321" not in str(refusal.value)


def test_a_folder_that_all_users_share_is_refused_and_stays_open(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(InputError, match="shared with other users"):
        make_private_folder(tmp_path)
    assert mode(tmp_path) == 0o1777
