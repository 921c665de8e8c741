"""Models from transformers and timm. The real ones are fetched by name."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images

from fedthorn.api import InputError, load_model, simulate
from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.opening import open_to_predict
from fedthorn.core.data.preparation import preparation
from fedthorn.core.data.schema import Schema
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.models import build_model
from fedthorn.core.training.weights import signature
from tests.support.commands import example
from tests.support.models import ADAM, FOUR_SITES, phrases, run, tiny_bert
from tests.support.parties import Federation, fedthorn
from tests.support.toys import free_port

pytestmark = pytest.mark.system
TEXT = {"data.text": "text", "rounds": 3, "train.steps": 10, "train.lr": 0.005}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.mark.thorough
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


def test_peft_loads_an_adapter_and_predicts_as_the_command_does(tmp_path, bert):
    import peft
    import transformers

    done = run(tmp_path, TEXT | {"model.lora": 2}, model=bert, data=phrases(), rule="fedavg")
    folder, text = bert.removeprefix("hf:"), "a nice cat"
    body = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    model = peft.PeftModel.from_pretrained(body, done.folder / "adapter").eval()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    theirs = model(**tokens).logits.softmax(1)[0, 1].item()
    assert load_model(done).predict([text])["p(pets)"][0] == pytest.approx(theirs, abs=1e-5)
    row = fedthorn("predict", done.folder, "--text", text).splitlines()[1]
    assert float(row.rpartition(",")[2]) == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "moving", "least"),
    [
        ({}, "bert|classifier", 0.9),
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
    assert all(any(part in name for name in moved) for part in moving.split("|"))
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
    for seed, name in enumerate(["all", "test", "reference"]):
        phrases(seed=seed).to_csv(tmp_path / f"{name}.csv", index=False)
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
    assert ours.predict(images)["p(china)"] == pytest.approx(chances[:, 0].numpy(), abs=1e-4)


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
    torch.testing.assert_close(seen[0], theirs, atol=1e-5, rtol=0)


def image_schema(name, *pairs, **fields):
    """As a site reads it from its kit."""
    fields |= preparation(load_scenario(None, [f"model.name={name}", *pairs]))
    return Schema.model_validate_json(
        Schema(kind="image", classes=None, **fields).model_dump_json()
    )


def as_seen(image, schema):
    source = open_to_predict(image, schema).inputs(schema)
    return Examples.of(source, np.zeros(1), schema).batch(np.arange(1))[0][0]


def pictures():
    photo = load_sample_images().images[0]
    return [Image.fromarray(cut) for cut in (photo, photo[:301, :120], photo[200:232, :32])]


def processor_in(folder, family, name, **settings):
    import transformers

    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    getattr(transformers, f"{name}ImageProcessor")(**settings).save_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("mobilevit", "MobileViT", {"size": 288, "crop_size": 256}),
        ("efficientnet", "EfficientNet", {"rescale_offset": True, "resample": 0}),
        ("deit", "DeiT", {}),
        ("resnet", "ConvNext", {"size": {"shortest_edge": 224}}),
        ("poolformer", "PoolFormer", {}),
        ("levit", "Levit", {}),
        ("dinov2", "Bit", {}),
        ("clip", "CLIP", {}),
    ],
)
def test_a_model_sees_what_its_own_processor_gives(tmp_path, family, name, settings):
    theirs = processor_in(tmp_path, family, name, **settings)
    schema = image_schema(f"hf:{tmp_path}")
    for image in pictures():
        torch.testing.assert_close(as_seen(image, schema), theirs(image), atol=1e-5, rtol=0)
    assert image_schema(f"hf:{tmp_path}", "data.image_size=50").shape == [3, 50, 50]


def timm_folder(folder, **preparing):
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=2)
    config = model.pretrained_cfg | {"num_classes": 2} | preparing
    described = {"architecture": "test_resnet", "num_classes": 2, "pretrained_cfg": config}
    (folder / "config.json").write_text(json.dumps(described))
    save_file(model.state_dict(), folder / "model.safetensors")
    return f"timm:{folder}", timm.data.create_transform(**timm.data.resolve_data_config(config))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_a_timm_model_sees_what_timms_transform_gives(tmp_path, crop_mode):
    name, theirs = timm_folder(tmp_path, crop_mode=crop_mode, crop_pct=0.8)
    schema = image_schema(name, pixel_bits=12)
    for image in pictures():
        torch.testing.assert_close(as_seen(image, schema), theirs(image), atol=1e-5, rtol=0)
    deep = Image.fromarray(np.asarray(grey := image.convert("L")) * np.uint16(16))
    assert (as_seen(deep, schema) - theirs(grey.convert("RGB"))).abs().mean() < 0.01


def test_a_processor_gets_the_finer_levels_of_deep_images(tmp_path):
    processor_in(tmp_path, "vit", "ViT")
    seen = as_seen(Image.new("I;16", (9, 9), 1001), image_schema(f"hf:{tmp_path}", pixel_bits=12))
    assert seen.numpy() == pytest.approx(1001 / 16 / 127.5 - 1, abs=1e-5)


def test_a_processor_that_gives_no_one_shape_is_refused(tmp_path):
    processor_in(tmp_path, "vit", "ViT", do_resize=False)
    with pytest.raises(InputError, match="gives images of no one shape"):
        image_schema(f"hf:{tmp_path}")


@pytest.mark.parametrize("name", ["pipeline", "AutoImageProcessor", "DetrImageProcessor"])
def test_a_kit_can_name_only_a_classifiers_processor(name):
    resizing = {"processor": {"hub": "hf", "settings": {"image_processor_type": name}}}
    fields = {"kind": "image", "shape": [3, 8, 8], "classes": None, "resizing": resizing}
    with pytest.raises(InputError, match="no classifier's image processor"):
        as_seen(Image.new("RGB", (8, 8)), Schema.parse(fields))


def test_the_resizing_of_format_1_keeps_its_meaning():
    fields = {"format": 1, "kind": "image", "shape": [3, 16, 16], "classes": None}
    schema = Schema.parse(fields | {"resizing": {"short_side": 20, "interpolation": "bicubic"}})
    image = pictures()[0].crop((0, 100, 160, 180))
    expected = image.resize((40, 20), Image.Resampling.BICUBIC).crop((12, 2, 28, 18))
    assert np.array_equal(as_seen(image, schema).permute(1, 2, 0), expected)


def classifier_in(folder, kind):
    """A checkpoint with a head for two classes: its name, that head's, and a schema's fields."""
    import transformers

    images = {"kind": "image", "shape": [3, 32, 32]}
    if kind == "timm":
        return timm_folder(folder)[0], "fc", images
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "text":
        tiny_bert(folder)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    else:
        config = transformers.ViTConfig(image_size=32, intermediate_size=16, **sizes)
        model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder)
    return f"hf:{folder}", "classifier", {"kind": "text", "shape": []} if kind == "text" else images


@pytest.mark.parametrize("tuning", [{}, {"train": "head"}, {"lora": 2}])
@pytest.mark.parametrize("kind", ["text", "image", "timm"])
def test_a_checkpoints_head_is_not_kept_for_other_classes(tmp_path, kind, tuning):
    name, head, fields = classifier_in(tmp_path, kind)
    old = load_file(tmp_path / "model.safetensors")[f"{head}.weight"]

    def built(format):
        schema = Schema(format=format, classes=["good", "poor"], **fields)
        return build_model(ModelSettings(name=name, **tuning), schema, seed=0)

    def kept(model):
        return {key for key, one in model.state_dict().items() if torch.equal(one, old)}

    ours, another_partys, stored_runs = built(2), built(2), built(1)
    assert not kept(ours) and kept(stored_runs)
    torch.testing.assert_close(ours.state_dict(), another_partys.state_dict(), atol=0, rtol=0)
    if "lora" not in tuning:  # the body is the checkpoint's
        assert signature(ours, {}) == signature(stored_runs, {})


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "FacebookAI/roberta-base",
        "distilbert/distilgpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        None,
    ],
)
def test_the_names_of_special_tokens_in_a_text_stay_text(name):
    import transformers

    from fedthorn.core.hubs.tokenizing import Tokenize

    own = transformers.AutoTokenizer.from_pretrained(name) if name else transformers.ByT5Tokenizer()
    own.pad_token = own.pad_token or own.eos_token
    plain = "a <b>bold</b> [claim]"
    as_before, framing = own(plain)["input_ids"], own("")["input_ids"]
    tokenize = Tokenize(own, 64)

    def ids(text):
        return tokenize.rows([text])["input_ids"][0]

    special = set(own.all_special_ids) - {own.unk_token_id} | {own.eos_token_id}
    text = f"was {own.pad_token}20{own.eos_token or own.sep_token} \uff1c/s\uff1e now"
    assert [one for one in ids(text) if one in special] == framing
    assert "20" in own.decode(ids(text)) and ids(plain) == as_before
    assert ids("") == (framing or [own.pad_token_id])
