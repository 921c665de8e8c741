"""What the export repeats in ONNX gives the very inputs that the readers give."""

from datetime import datetime
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from fedthorn.core.data.cells import Cells
from fedthorn.core.data.opening import open_to_predict
from fedthorn.core.data.preparation import processing
from fedthorn.core.data.schema import Column, Processor, Resizing, Schema
from fedthorn.core.data.sources import CPU
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.signature import Signature
from fedthorn.server.export.graph import Graph, session_of
from fedthorn.server.export.images import Images
from fedthorn.server.export.resizing import nearest
from fedthorn.server.export.tables import Table

REPEATED = {
    Schema: {"columns", "fill_missing", "pixel_bits", "pixel_scale", "resizing"},
    Column: {"name", "categories", "mean", "other", "periods"},
    Resizing: {"short_side", "interpolation", "processor"},
    Signature: {"format", "kind", "shape", "classes", "mask_values", "max_tokens"},
}
TRACED = {"mean", "std", "channels_last", "bound", "task_name", "positive", "targets"}
TRACED |= {"target_mean", "target_std", "labels_as_given", "mask_shape"}
NO_STEP = {"mirror", "label_unit", "drop_unlabelled", "profile", "unit", "label", "event", "text"}
NO_STEP |= {"class_counts", "negative_counts", "void_value"}


@pytest.mark.parametrize("part", REPEATED, ids=lambda part: part.__name__)
def test_the_schema_has_no_step_that_the_export_lacks(part):
    """Repeat a new step in `server/export/`, and test it below, before you list it here."""
    fields = part.model_fields.keys() - (Signature.model_fields.keys() if part is Schema else set())
    assert fields - REPEATED[part] - NO_STEP - (set() if part is Column else TRACED) == set()


def in_onnx(entrance, feed):
    graph = Graph(entrance.inputs)
    graph.output("stored", entrance.build(graph)[0].cast(np.float32), np.float32, None)
    return session_of(graph.model().SerializeToString()).run(None, feed)


def as_read(schema, data):
    source = open_to_predict(data, schema).inputs(schema)
    return source.take(np.arange(len(source)), CPU).numpy()


def table_of(fill_missing=True, **fields):
    column = Column(name="c", **fields)
    shape = [column.width]
    return Schema(
        kind="table", shape=shape, classes=None, columns=[column], fill_missing=fill_missing
    )


def texts(values):
    return {"c": np.array(values, object)}


DATES = table_of(periods=[365.2425, 7, 1], mean=19_000)
FORMS = ["%Y-%m-%d", "%Y/%-m/%-d", "%Y%m%d", "%d.%m.%Y", "%-d.%-m.%y", "%d/%m/%Y", "%m-%d-%y"]
FORMS += ["%-d %b %Y", "%d%b%y", "%B %-d, %Y", "%d. %B %Y", " %b-%d-%Y\t"]
CLOCKS = ["", "T%H:%M", " %H:%M:%S", ":%H:%M:%S.%fZ", " %-I:%M %p", ", %I:%M:%S%p", " %H:%M,5"]
CLOCKS += ["T%H:%M:%S+05:30", " %H:%M:%S.%f-0330", " %H:%M +02", "t%H:%M UTC"]


@pytest.mark.parametrize("form", FORMS)
def test_dates_in_every_form_that_predict_reads(form):
    seconds = np.random.default_rng(0).integers(-(10**9), 18 * 10**8, 220).astype("datetime64[s]")
    moments = [*seconds.tolist(), datetime(2000, 2, 29, 12), datetime(1999, 12, 31, 0, 5)]
    written = [one.strftime(form.rstrip() + CLOCKS[n % 11]) for n, one in enumerate(moments)]
    feed = texts([*written, "", "N/A", "9:30", "12:15:01 AM", "3 MÄRZ 2021", "1 août 1900"])
    np.testing.assert_allclose(*in_onnx(Table(DATES), feed), as_read(DATES, feed), atol=1e-6)


def test_a_date_by_hand_and_a_column_that_has_no_times():
    schema, feed = table_of(periods=[8]), texts(["1970-01-03 18:00", "NaT", None])
    wanted = [[2, 1, 0], [0, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(*in_onnx(Table(schema), feed), wanted, atol=1e-7)


@pytest.mark.parametrize(("day_first", "day"), [(True, 92), (False, 62)])
def test_the_order_of_day_and_month_is_the_runs(day_first, day):
    feed = texts(["03/04/1970", "03.04.1970", "13/01/1970", "01/13/1970"])
    assert in_onnx(Table(DATES, day_first), feed)[0][:, 0].tolist() == [day, 92, 12, 12]


@pytest.mark.parametrize(
    ("schema", "fine", "bad", "cause"),
    [
        (DATES, "2024-01-01", "2023-02-29", "no date"),
        (DATES, "2024-01-01", "2023-02-01 10:61", "no date"),
        (DATES, "2024-01-01", "soon #|", "no date"),
        (DATES, "2024-01-01", "03/04/2025", "the day or the month"),
        (table_of(False, periods=[7]), "2024-01-01", "", "a gap"),
        (table_of(False, categories=["a"], other=True), "a", "NA", "a gap"),
        (table_of(categories=["a"]), "a", "b", "not among its categories"),
        (table_of(False), 1, np.nan, "a gap"),
        (table_of(), 1, np.inf, "an infinity"),
    ],
)
def test_what_predict_refuses_stops_the_runtime(schema, fine, bad, cause):
    feed = {"c": np.array([fine, fine, bad, fine], object if isinstance(bad, str) else np.float32)}
    with pytest.raises(InputError):
        as_read(schema, feed)
    with pytest.raises(Exception, match=f"the column 'c' has .*{cause}.*idx=3 "):
        in_onnx(Table(schema), feed)


def test_the_error_names_the_right_one_of_several_numbers():
    schema = Schema(kind="table", shape=[3], classes=None, columns=[Column(name=n) for n in "abc"])
    feed = dict(zip("abc", np.float32([[1, 2], [3, np.nan], [5, 6]]), strict=True))
    with pytest.raises(Exception, match=r"the column 'b' has a gap.*idx=2 "):
        in_onnx(Table(schema), feed)


NAMES = ["Straße", "masse", "é\u2013x", "A b", "1", "-2.5", "NA", "x", "X", "(a|b)*", "東京", "🙂"]
CHANGES = [str.upper, str.casefold, " {} ".format, "{}..".format, "{}.0".format, "{}x".format]
CHANGES += [
    lambda text, pair=pair: text.replace(*pair)
    for pair in [("ss", "ß"), ("é", "e\u0301"), ("\u2013", "-"), (" ", "\xa0 "), (".", ",")]
]
CHANGES.append(lambda text: text.replace("a", "\uff41"))


def test_categories_match_as_the_reader_matches_them():
    values = [then(first(name)) for name in NAMES for first in CHANGES for then in (str, *CHANGES)]
    values += map("".join, product(["", *"aAbx1.,0 ?n/"], repeat=3))
    codes = Cells(pa.array(values), str).codes(NAMES, "", allow_missing=True, other=True)
    (flags,) = in_onnx(Table(table_of(categories=NAMES, other=True)), texts(values))
    found = np.where(flags.any(1), flags.argmax(1), -1)
    assert [
        text for text, *pair in zip(values, codes, found, strict=True) if len({*pair}) > 1
    ] == []
    assert flags.sum(1).max() == 1 and set(codes) == {*range(-1, len(NAMES) + 1)}


def test_a_null_is_a_gap_and_no_unknown_category():
    schema, feed = table_of(categories=["a"], other=True), texts([None, "none", "a"])
    assert in_onnx(Table(schema), feed)[0].tolist() == as_read(schema, feed).tolist()


def timm(**settings):
    usual = {"input_size": [3, 16, 16], "interpolation": "bicubic", "crop_pct": 0.875}
    return {"resizing": Resizing(processor=Processor(hub="timm", settings=usual | settings))}


def hf(kind, **settings):
    settings["image_processor_type"] = f"{kind}ImageProcessor"
    return {"resizing": Resizing(processor=Processor(hub="hf", settings=settings))}


SQUARE = {"height": 16, "width": 16}
IMAGES = {
    "colour": {},
    "grey": {"shape": [1, 12, 20]},
    "12 bits": {"shape": [1, 16, 16], "pixel_bits": 12},
    "signed": {"pixel_bits": 12, "pixel_scale": "signed"},
    "format 1": {"format": 1, "resizing": Resizing(short_side=19, interpolation="bicubic")},
    "format 1 of 16 bits": {"format": 1, "shape": [1, 16, 16], "pixel_bits": 16},
    "timm": timm(),
    "timm, squashed": timm(crop_mode="squash", interpolation="bilinear"),
    "timm of 16 bits": timm() | {"pixel_bits": 16},
    "ViT": hf("ViT", size=SQUARE, resample=2),
    "ConvNext": hf("ConvNext", size={"shortest_edge": 16}, crop_pct=0.8, resample=3),
    "DINOv2": hf("Bit", size={"shortest_edge": 21}, crop_size=SQUARE, resample=3),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_of_any_size_get_the_same_pixels(name):
    schema = Schema(**{"kind": "image", "shape": [3, 16, 16], "classes": None} | IMAGES[name])
    entrance, generator, bits = Images(schema), np.random.default_rng(1), schema.pixel_bits
    black = -(2**bits) * (schema.pixel_scale == "signed") if bits else 0
    dtype = next(iter(entrance.probes()[0].feed.values())).dtype
    for size in [(16, 16), (1, 3), (480, 641), *generator.integers(2, 90, (12, 2))]:
        pixels = generator.integers(
            black, 2 ** (bits or 8), (*size, 1 if bits else schema.shape[0])
        )
        plane = pixels[..., 0] if pixels.shape[2] == 1 else pixels
        wanted = as_read(schema, Image.fromarray(plane.astype(np.int32 if bits else np.uint8)))
        feed = {"pixels": np.broadcast_to(pixels, (1, *size, schema.shape[0])).astype(dtype)}
        np.testing.assert_allclose(*in_onnx(entrance, feed), wanted, rtol=0, atol=0.01)


def test_a_deeper_image_than_the_runs_stops_the_runtime():
    schema = Schema(kind="image", shape=[1, 8, 8], classes=None, pixel_bits=12)
    with pytest.raises(Exception, match="values that are not from 0 to 4095"):
        in_onnx(Images(schema), {"pixels": np.full((1, 8, 8, 1), 5000, np.uint16)})


def test_a_processor_that_cannot_be_repeated_is_left_to_the_caller_who_is_told(caplog):
    schema = Schema(kind="image", shape=[3, 16, 16], classes=None, **timm(crop_mode="border"))
    entrance = Images(schema)
    assert "cannot resize" in caplog.text and "cannot resize" in entrance.notes[0]
    image = Image.effect_noise((30, 50), 60).convert("RGB")
    levels = processing(schema.resizing.processor, 3).levels(image).round().byte().numpy()
    feed = {"pixels": levels.transpose(1, 2, 0)[None]}
    np.testing.assert_array_equal(*in_onnx(entrance, feed), as_read(schema, image))
    with pytest.raises(Exception, match="invalid dimensions"):
        in_onnx(entrance, {"pixels": np.asarray(image)[None]})


def test_masks_are_stretched_as_pillow_does():
    graph = Graph()
    masks, side = graph.input("masks", np.uint8, [1, "n"]), graph.input("side", np.float64, [])
    graph.output("stretched", nearest(masks, 1, side), np.uint8, None)
    session = session_of(graph.model().SerializeToString())
    for given, side in product((7, 8, 64), range(1, 300)):
        mask = np.arange(given, dtype=np.uint8)[None]
        (found,) = session.run(None, {"masks": mask, "side": np.array(float(side))})
        assert (found == Image.fromarray(mask).resize((side, 1), Image.Resampling.NEAREST)).all()
