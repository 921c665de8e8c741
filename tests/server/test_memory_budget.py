"""Past its budget a round lies on disk, and gives the same model."""

import tempfile
from pathlib import Path

import pytest
import torch

from fedthorn.core.errors import RunError
from fedthorn.core.scratch import IN_MEMORY, DiskScratch, MemoryBudget
from tests.support.commands import run_locally, wait_until


def resident_file_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(int(status.partition(key)[2].split()[0]) for key in ("RssFile:", "RssShmem:"))


@pytest.mark.parametrize("rule", ["nnm+median", "krum", "centered-clipping", "thorn", "fedta"])
def test_a_run_on_disk_gives_the_same_model_and_leaves_nothing(tmp_path, monkeypatch, rule):
    pairs = ["rounds=2", "train.steps=2", f"strategy.name={rule}", "attack.name=alie"]
    pairs += ["strategy.warmup_epochs=0"] * (rule == "fedta")
    folders, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: folders.append(dir) or make(dir=dir))
    in_memory = run_locally(tmp_path / "a", *pairs)
    assert not folders
    on_disk = run_locally(tmp_path / "b", *pairs, "server.memory_gb=0.0001")
    assert set(folders) == {tmp_path / "b"}
    assert on_disk["model_sha256"] == in_memory["model_sha256"]
    assert len([*(tmp_path / "b").iterdir()]) == len([*(tmp_path / "a").iterdir()])


def test_the_budget_counts_each_reply_twice_and_twelve_models():
    assert MemoryBudget(4).scratch(100_000_000, 14) is IN_MEMORY
    assert MemoryBudget(4).scratch(100_000_000, 15) is not IN_MEMORY
    assert [MemoryBudget(4).replies_that_fit(size) for size in (10**8, 10**10)] == [14, 1]


def test_a_matrix_on_disk_leaves_memory_and_keeps_its_values(tmp_path):
    matrix = DiskScratch(tmp_path).matrix(8, torch.empty(4_000_000))
    before = resident_file_bytes()
    matrix.fill_(3)
    wait_until(lambda: resident_file_bytes() - before < matrix.nbytes / 8)
    assert matrix.min() == 3


def test_a_disk_without_room_is_named(tmp_path):
    with pytest.raises(RunError, match=f"server.memory_gb, and {tmp_path} cannot take"):
        DiskScratch(tmp_path).buffer(1 << 60)
