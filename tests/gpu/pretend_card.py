"""A stand-in for a GPU. Its tensors hold real values on the CPU, but keep to CUDA's rules.

It raises where devices mix, and counts the bytes that go to the host. It knows nothing of cuDNN,
of memory or of speed.
"""

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CARD, CPU = torch.device("cuda", 0), torch.device("cpu")
READS = {"item", "tolist", "__float__", "__int__", "__bool__", "__index__", "__format__"}
UNCHECKED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "__deepcopy__"}


def storage_of(tensor):
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_card(value):
    return isinstance(value, Tensor) and hasattr(storage_of(value), "on_card")


def tensors_in(*values):
    return [one for one in tree_leaves(values) if isinstance(one, Tensor)]


def put_on_card(result):
    for tensor in tensors_in(result):
        storage_of(tensor).on_card = True
    return result


def leaves_behind(node):
    seen, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [one for one, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def is_card(device):
    return device is not None and torch.device(device).type == "cuda"


class PretendCard(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.to_host, self.operations, self.free = 0, 0, 16 << 30
        answers = {"is_available": True, "device_count": 1, "current_device": 0, "init": None}
        for name, answer in (answers | {"memory_reserved": 0, "memory_allocated": 0}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (self.free, 16 << 30))
        monkeypatch.setattr(torch.cuda, "default_generators", (torch.Generator(),))
        monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda _: None)  # for cuDNN

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if name in UNCHECKED:
            result = function(*args, **kwargs)
            return put_on_card(result) if args and on_card(args[0]) else result
        if name == "copy_":
            self.to_host += args[1].nbytes * (on_card(args[1]) and not on_card(args[0]))
            return function(*args, **kwargs)
        given = tensors_in(args, kwargs)
        there = self._checked(name, args, given)
        if (device := kwargs.get("device")) is not None:
            there, kwargs = is_card(device), kwargs | {"device": CPU}
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} on the card got a generator of the CPU")
        result = function(*args, **kwargs)
        if there and name == "as_tensor" and not any(map(on_card, given)):
            result = result.clone()
        if there and name == "backward":  # no mode sees what Opacus's hooks make within it
            put_on_card(
                [getattr(one, "grad_sample", None) for one in leaves_behind(args[0].grad_fn)]
            )
        self.operations += there
        return put_on_card(result) if there else result

    def _checked(self, name, args, given):
        """Whether the operation runs on the card."""
        if not any(map(on_card, given)):
            return False
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the card has no NumPy view")
        self.to_host += args[0].nbytes if name in READS else 0
        if name in ("__getitem__", "__setitem__") and on_card(args[0]):
            given = tensors_in(args[0], args[2:])  # indices may come from the CPU
        changes_first = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        for place, tensor in enumerate(given):
            is_scalar = tensor.ndim == 0 and name not in ("stack", "cat")
            if not on_card(tensor) and (not is_scalar or (changes_first and place == 0)):
                raise RuntimeError(f"{name} got tensors on both the card and the CPU")
        return True

    def _attribute(self, getter, tensor):
        if not on_card(tensor):
            return getter(tensor)
        known = {"device": CARD, "is_cuda": True, "is_cpu": False}
        name = getter.__self__.__name__ if hasattr(getter.__self__, "__name__") else ""
        return known[name] if name in known else put_on_card(getter(tensor))

    def _moved(self, name, tensor, *args, **kwargs):
        copy, was_there = kwargs.pop("copy", False), on_card(tensor)
        if name != "to":
            args, kwargs = (name,), {}
        device, dtype, _, form = torch._C._nn._parse_to(*args, **kwargs)
        there = was_there if device is None else is_card(device) or any(map(on_card, args))
        options = {"memory_format": form} if form else {}
        result = tensor.to(dtype or tensor.dtype, copy=copy or there != was_there, **options)
        self.to_host += tensor.nbytes * (was_there and not there)
        return put_on_card(result) if there else result
