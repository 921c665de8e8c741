"""Models from transformers and timm. The real ones are fetched by name."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images

from fedthorn.api import InputError, load_model, simulate
from tests.support.commands import example
from tests.support.models import ADAM, FOUR_SITES, phrases, run, tiny_bert
from tests.support.parties import Federation, fedthorn
from tests.support.toys import free_port

pytestmark = pytest.mark.system
TEXT = {"data.text": "text", "rounds": 3, "train.steps": 10, "train.lr": 0.005}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


def test_the_text_example_gives_an_adapter_that_peft_loads(tmp_path):
    import peft
    import transformers

    scenario = example("text", tmp_path) / "scenario.toml"
    options = {"out": tmp_path / "run", "engine": "local", "progress": False}
    done = simulate(scenario, overrides={"rounds": 2}, **options)
    assert done.summary["accuracy"] > 0.5  # a guess gets a sixth
    assert done.summary["bytes_up"] < 2 * 4 * 200_000  # of a model of 90 MB

    texts = ["an arcade game with spaceships", "MIDI synthesizer and audio mixer"]
    ours = load_model(done).predict(texts)
    assert ours["prediction"] == ["games", "sound"]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    body = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=6)
    model = peft.PeftModel.from_pretrained(body, done.folder / "adapter").eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    theirs = model(**tokens).logits.softmax(1).detach()
    assert ours["p(games)"] == pytest.approx(theirs[:, 1].numpy(), abs=1e-5)
    assert ",games," in fedthorn("predict", done.folder, "--text", texts[0]).splitlines()[1]


@pytest.mark.parametrize(
    ("changes", "moving", "least"),
    [
        ({}, "", 0.9),
        ({"model.train": "head"}, "classifier", 0),
        ({"model.lora": 2, "train.lr": 0.01, "train.steps": 30}, "lora|classifier", 0.9),
    ],
)
def test_only_what_trains_moves_and_travels(tmp_path, bert, changes, moving, least):
    runs = [
        run(
            tmp_path / str(n),
            TEXT | changes | {"rounds": n},
            model=bert,
            data=phrases(),
            rule="fedavg",
        )
        for n in (1, 4)
    ]
    first, last = (load_file(one.folder / "model.safetensors") for one in runs)
    moved = [name for name in first if not torch.equal(first[name], last[name])]
    assert all(re.search(moving, name) for name in moved)
    assert runs[1].summary["accuracy"] > least and runs[1].summary["loss"] < runs[0].summary["loss"]
    size = sum(last[name].nbytes for name in moved)
    assert size < runs[0].summary["bytes_up"] / 4 < size + 300 * len(moved)


def test_thorn_refuses_noise_in_an_adapter(tmp_path, bert):
    done = run(tmp_path, TEXT | {"model.lora": 2}, model=bert, data=phrases(), attack="gaussian")
    (attacker,) = done.summary["attackers"]
    assert all(record["clients"][attacker]["weight"] == 0 for record in done.rounds)


def test_a_site_names_the_model_and_the_loss_itself_and_needs_the_servers_frozen_weights(
    tmp_path, bert
):
    for name in ("all", "test", "reference"):
        phrases().to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "mine.py").write_text("from torch.nn.functional import cross_entropy as loss")
    files = {key: f"{key}.csv" for key in ("test", "reference")}
    scenario = {"seed": 0, "rounds": 2, "model": {"name": bert, "lora": 2}}
    scenario |= {"data": files | {"sites": ["all.csv"], "text": "text"}}
    scenario |= {"train": {"loss": "mine:loss"}, "strategy": {"name": "fedavg"}}
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}") as federation:
        kit = federation.kits / "client-0"
        with pytest.raises(InputError, match="to fetch it, pass that name to --model"):
            fedthorn("client", kit, "--wait=0")
        with pytest.raises(InputError, match="name your own copy with --loss"):
            fedthorn("client", kit, "--wait=0", "--model", bert)

        server, own = federation.server(), ["--data=all.csv", "--loss=mine:loss", "--model"]
        other = federation.client(0, *own, tiny_bert(tmp_path / "other", seed=1))
        other.ends_with(2)
        assert "frozen" in other.said
        for party in (federation.client(0, *own, bert), server):
            party.ends_with(0)
    assert federation.run.summary()["model_sha256"] == federation.simulated()["model_sha256"]


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    config = {"model_type": "planted", "auto_map": {"AutoConfig": "net.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="brings code of its own"):
        run(tmp_path / "run", TEXT, model=f"hf:{tmp_path}", data=phrases())
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Cuts of many shapes from scikit-learn's two photographs."""
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, photo in zip(["china", "flower"], load_sample_images().images, strict=True):
        (folder / name).mkdir()
        for number in range(20):
            (top, left), (height, width) = generator.integers(60, 200, (2, 2))
            cut = photo[top : top + height, left : left + width]
            Image.fromarray(cut).save(folder / name / f"{number}.png")
    return folder


def test_the_head_of_a_timm_model_sees_images_as_timm_prepares_them(tmp_path, photos):
    import timm

    changes = {"model.train": "head", "rounds": 2}
    done = run(tmp_path, changes, model="timm:resnet18.a1_in1k", data=photos, rule="fedavg")
    assert done.summary["accuracy"] > 0.85 and done.rounds[0]["bytes_up"] < 4 * 5000

    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2).eval()
    theirs.fc.load_state_dict((ours := load_model(done)).module.fc.state_dict())
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    images = [Image.open(file) for file in photos.glob("*/1*.png")][::4]
    chances = theirs(torch.stack(list(map(prepare, images)))).softmax(1).detach()
    assert ours.predict(images)["p(china)"] == pytest.approx(chances[:, 0].numpy(), abs=0.01)


@pytest.mark.parametrize("family", ["ViT", "ConvNext"])
def test_an_image_model_in_a_folder_takes_lora_and_its_own_preparation(tmp_path, photos, family):
    import transformers

    if family == "ViT":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes, size = (
            sizes | {"image_size": 32, "intermediate_size": 16},
            {"height": 32, "width": 32},
        )
    else:
        sizes, size = {"hidden_sizes": [8] * 4, "depths": [1] * 4}, {"shortest_edge": 32}
    config = getattr(transformers, f"{family}Config")(**sizes)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "model")
    prepare = getattr(transformers, f"{family}ImageProcessor")(size=size)
    prepare.save_pretrained(tmp_path / "model")

    changes = FOUR_SITES | ADAM | {"model.lora": 2, "rounds": 1}
    done = run(tmp_path / "run", changes, model=f"hf:{tmp_path}/model", data=photos, rule="fedavg")
    model, image = load_model(done), Image.open(photos / "flower/3.png")
    seen = []
    model.module.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model.predict(image)
    theirs = prepare(image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(seen[0], theirs, atol=0.05, rtol=0)
