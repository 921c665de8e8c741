"""Models and inputs in the forms that users bring."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from fedthorn.api import InputError, export, load_model
from tests.server.export.support import answers_of, check_agree, trained
from tests.support.cases import thorough
from tests.support.models import ADAM, Bag, sequences

pytestmark = pytest.mark.system


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(3, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, series):
        return {"logits": self.head(self.cell(series)[0][:, -1])}


class Odd(nn.Linear):
    def __init__(self, change):
        super().__init__(36, 2)
        self.change = change

    def forward(self, series):
        return self.change(super().forward(series.flatten(1)))


def convolution():
    return nn.Sequential(nn.Conv1d(12, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(4, 2))


MODELS = {
    "sigmoid": lambda: Odd(lambda logits: (8 * logits[:, 0]).sigmoid()),
    "one batch size": lambda: Odd(lambda logits: logits.view(len(logits), 2)),
    "squeezed": lambda: Odd(lambda logits: logits[:, :1].squeeze()),
    "a sigmoid for each class": lambda: Odd(lambda logits: (logits - 12).sigmoid()),
    "log-softmax": lambda: Odd(lambda logits: logits.log_softmax(1)),
    "recurrent": Recurrent,
    "float64": lambda: convolution().double(),
    "float16": lambda: convolution().half(),
}


@pytest.fixture
def series(tmp_path):
    """Twelve steps of three sensors, each in its own unit."""
    noise = np.random.default_rng(0).normal(size=(200, 12, 3))
    values = (noise * [1, 50, 0.1] + [0, 300, 7]).astype(np.float32)
    np.savez(file := tmp_path / "series.npz", x=values, y=noise[:, -1, 1] > 0)
    return file, values


@pytest.mark.parametrize("name", [*list(MODELS)[:2], *thorough(*list(MODELS)[2:])])
def test_a_model_of_ones_own_on_series(tmp_path, series, capfd, name):
    (file, values), build = series, MODELS[name]
    run = trained(tmp_path, ADAM, data=file, model=build)
    model, _ = export(run, out=tmp_path / "model.onnx", model=build)
    assert ("row by row" in capfd.readouterr().err) == (name in ("one batch size", "squeezed"))
    values = np.concatenate([values, 5 * values[:20] - 4 * values.mean(0)])  # far out, so sure
    predicted = load_model(run, model=build).predict(values)
    check_agree(answers_of(model, {"inputs": values}), predicted)
    assert answers_of(model, {"inputs": values[:1]})["probabilities"].shape == (1, 2)
    assert {node.domain for node in onnx.load(model).graph.node} == {""}
    assert b".py" not in model.read_bytes() and b"site-packages" not in model.read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda logits: logits if logits.sum() > 0 else logits + 1, "cannot be exported .*branch"),
        (lambda logits: logits + torch.rand_like(logits), "differs from `predict` by"),
    ],
    ids=["branching", "random"],
)
def test_a_model_that_cannot_be_exported_leaves_a_message_and_no_file(
    tmp_path, series, capfd, change, cause
):
    def build():
        return Odd(change)

    run = trained(tmp_path, data=series[0], model=build)
    capfd.readouterr()
    with pytest.raises(InputError, match=cause):
        export(run, out=tmp_path / "out/model.onnx", model=build)
    assert not (tmp_path / "out").exists() and capfd.readouterr() == ("", "")


def as_dict(tokens, mask, label):
    return {"tokens": tokens, "mask": mask, "label": label}


@pytest.mark.parametrize("form", [as_dict, *thorough(lambda *example: example)])
def test_inputs_of_several_parts_and_any_length_need_examples(tmp_path, form):
    data = sequences(form, 200)
    run, out = trained(tmp_path, ADAM, data=data, model=Bag), tmp_path / "model.onnx"
    with pytest.raises(InputError, match="--data"):
        export(run, out=out, model=Bag)
    export(run, out=out, model=Bag, data=data)

    tokens, mask = torch.randint(12, (30, 17)), torch.ones(30, 17)
    predicted = load_model(run, model=Bag).predict([*map(form, tokens, mask, [0] * 30)])
    names = ("tokens", "mask") if form is as_dict else ("input_0", "input_1")
    feed = dict(zip(names, (tokens.numpy(), mask.numpy()), strict=True))
    check_agree(answers_of(out, feed), predicted)


@pytest.mark.thorough
def test_tokens_of_one_length_stay_whole_numbers(tmp_path):
    def build():
        return nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(20, 2))

    tokens = torch.randint(9, (200, 5))
    data = torch.utils.data.TensorDataset(tokens, (tokens[:, 0] > 4).long())
    run = trained(tmp_path, ADAM, data=data, model=build)
    model, _ = export(run, out=tmp_path / "model.onnx", model=build)
    predicted = load_model(run, model=build).predict(data)
    check_agree(answers_of(model, {"inputs": tokens.numpy()}), predicted)


@pytest.mark.thorough
@pytest.mark.parametrize("keys", [{"model.train": "head"}, {"model.lora": 2}], ids=str)
def test_a_hubs_image_model_that_is_trained_in_part(tmp_path, keys):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    transformers.ViTModel(config).save_pretrained(base := tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(base)
    pixels = np.random.default_rng(0).integers(256, size=(120, 21, 30, 3), dtype=np.uint8)
    np.savez(file := tmp_path / "data.npz", x=pixels, y=pixels[:, 5, 5, 0] > 127)
    run = trained(tmp_path, keys | {"train.lr": 0.02}, data=file, model=f"hf:{base}")
    model, card = export(run, out=tmp_path / "model.onnx")
    check_agree(answers_of(model, {"pixels": pixels}), load_model(run).predict(pixels))
    assert "`hf:vit`" in card.read_text() and bytes(tmp_path) not in model.read_bytes()
