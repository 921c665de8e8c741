"""The limit that a site's state folder holds, and the folders that cannot hold one."""

import json
from pathlib import Path

import pytest

from fedthorn.client.deploy.budget import Budget
from fedthorn.client.deploy.lasting import IN_OUR_IMAGE, VOUCHED_FOR, why_passing
from fedthorn.client.spending import Count
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.resolver import load_scenario
from tests.support.parties import Federation, fedthorn

PLAIN = load_scenario()


def kit(epsilon, delta=1e-5):
    return load_scenario(None, [f"privacy.epsilon={epsilon}", f"privacy.delta={delta}"])


def started(scenario=PLAIN, key="a key", **own):
    """The limits with which a client trains that is started so, in the default folder."""
    budget = Budget(key, **own)
    with budget.held(scenario):
        privacy = budget.applied(scenario).privacy
    return privacy.epsilon, privacy.delta


def test_the_limit_holds_until_it_is_raised():
    assert started(kit(4, 1e-6)) == (4, 1e-6)
    assert started(key="a new key") == started(kit(9, 0.1), epsilon=7, delta=0.1) == (4, 1e-6)
    assert started(epsilon=2) == started(kit(4)) == (2, 1e-6)
    assert started(kit(1, 1e-7)) == started() == (1, 1e-7)
    assert started(kit(8), raised=5) == started(kit(8)) == (5, 1e-7)
    assert started(kit(6), raised=20, delta=1e-5) == started() == (6, 1e-5)


def test_counts_for_each_key_are_all_added_up_once_and_need_a_limit(default_state):
    def write(digit, count):
        steps = {"noise": 2.0, "rate": 0.1, "count": count}
        file = default_state / f"privacy-{32 * digit}.json"
        file.write_text(json.dumps({"format": 1, "history": [steps]}))
        return file

    def counts():
        return sorted(steps.count for steps in Count(default_state).read().all_steps)

    default_state.mkdir(parents=True)
    first, _ = write("a", 10), write("b", 7)
    with pytest.raises(InputError, match=r"without its limit.*--epsilon"):
        started()
    assert started(epsilon=3) == started() == (3, 1e-5) and counts() == [7, 10]
    first.unlink()
    write("b", 9)  # the release that made it was started once more
    assert counts() == [9, 10]


def test_only_a_process_with_the_same_key_may_share_a_private_folder(default_state):
    with Budget("one").held(PLAIN), Budget("two").held(PLAIN):
        assert not default_state.exists()
    with Budget("one").held(kit(4)):
        assert started(key="one") == (4, 1e-5)
        for scenario in (PLAIN, kit(1)):
            with pytest.raises(InputError, match="two clients need two folders"):
                started(scenario, key="two")
    (default_state / "client-that-was-killed.lock").touch()
    assert started(key="two") == (4, 1e-5)


def test_the_commands_keep_to_the_folders_limit(tmp_path, default_state):
    scenario = {
        "federation": {"clients": 2, "assistants": 1},
        "strategy": {"name": "fedta"},
        "model": {"name": "mlp"},
    }
    options = ["--assistant-address", "127.0.0.1:2"]
    with Federation(tmp_path, scenario, "127.0.0.1:1", *options) as federation:
        client, assistant = federation.kits / "client-0", federation.kits / "assistant-0"

    def limit_after(*options):
        with pytest.raises(RunError, match="gave up"):
            fedthorn("client", client, "--wait", 0, *options)
        return Count(default_state).read().limit.epsilon

    assert "of 2 spent" in fedthorn("check", client, "--epsilon", 2)
    assert not Count(default_state).exists()
    assert limit_after("--epsilon", 3) == 3
    assert "of 1 spent" in fedthorn("check", client, "--epsilon", 1)
    assert "of 3 spent at delta 1e-05 for each example" in " ".join(
        fedthorn("check", client).split()
    )
    assert limit_after("--raise-epsilon", 5) == 5
    with pytest.raises(InputError, match=r"holds a privacy limit.*leave out --data"):
        fedthorn("assistant", assistant, "--data", tmp_path)
    with pytest.raises(InputError, match="backdoor may use this site's data without noise"):
        fedthorn("client", client, "--data", tmp_path, "--attack", "backdoor")


DISK = "32 2 254:0 / / rw,relatime shared:1 - ext4 /dev/vda rw"
LAYERS = "32 2 0:52 / / rw - overlay overlay rw,lowerdir=/l,upperdir=/u"
HOSTS = "33 32 254:0 /var/lib/docker/containers/1f/hosts /etc/hosts rw - ext4 /dev/vda rw"


def at_state(source, kind="ext4", point=r"/my\040state"):
    return f"34 32 254:0 {source} {point} rw - {kind} none rw"


@pytest.mark.parametrize(
    ("mounts", "why"),
    [
        ([DISK], None),
        ([DISK, at_state("/", "tmpfs", "/my")], None),
        ([DISK, at_state("/", "tmpfs")], "in memory"),
        ([DISK, at_state("/", "tmpfs"), at_state("/srv")], None),
        ([DISK, at_state("/tmp/systemd-private-1f-site.service-x/tmp")], "private /tmp"),
        ([LAYERS], "no volume"),
        ([DISK.replace("ext4", "btrfs"), HOSTS], "no volume"),
        ([LAYERS, HOSTS, at_state("/var/lib/docker/volumes/site/_data")], None),
        ([LAYERS, HOSTS, at_state("/home/ann/site")], None),
        ([LAYERS, HOSTS, at_state(f"/var/lib/docker/volumes/{32 * '1f'}/_data")], "without a name"),
        ([LAYERS, at_state("/kubelet/pods/1/volumes/kubernetes.io~empty-dir/a")], "emptyDir"),
    ],
)
def test_a_folder_that_would_not_last_is_known_by_its_mount(tmp_path, monkeypatch, mounts, why):
    for name in (VOUCHED_FOR, IN_OUR_IMAGE):
        monkeypatch.delenv(name, raising=False)
    (table := tmp_path / "mountinfo").write_text("\n".join(mounts))
    found = why_passing(Path("/my state/site"), table)
    assert why in found if why else found is None


def test_only_a_private_site_is_refused_a_folder_in_memory(tmp_path, monkeypatch):
    monkeypatch.delenv(VOUCHED_FOR, raising=False)
    (link := tmp_path / "link").symlink_to("/dev/shm")
    assert started(folder=link / "state") == (None, 1e-5)
    with pytest.raises(InputError, match=r"would not last.*in memory.*--state"):
        started(kit(4), folder=link / "state")
