"""The hash by which a model is known in summaries and audit logs."""

import hashlib
import struct

import pytest
import safetensors.torch
import torch

from fedthorn.core.checksums import saved_shared_sha256, shared_sha256, tensors_sha256


def test_a_hash_worked_by_hand():
    tensors = {"b": torch.zeros(0, 2, dtype=torch.int64), "a": torch.tensor(1.5)}
    text = b"a torch.float32 []\n" + struct.pack("<f", 1.5) + b"b torch.int64 [0, 2]\n"
    assert tensors_sha256(tensors) == hashlib.sha256(text).hexdigest()


@pytest.mark.parametrize("kind", safetensors.torch._TYPES.values(), ids=str)
def test_a_file_has_the_hash_of_its_tensors(kind, tmp_path):
    shapes = {"z": (2, 3), "empty": (0, 2), "lone": (), "head.original_module.bias": (2,)}
    tensors = {name: (3 * torch.rand(shape)).to(kind) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, file := tmp_path / "model.safetensors")
    assert saved_shared_sha256(file) == shared_sha256(tensors) != tensors_sha256(tensors)
