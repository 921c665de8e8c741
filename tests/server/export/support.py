import numpy as np
import onnxruntime
import pandas as pd

from tests.support.models import run

QUICK = {"rounds": 2, "train.steps": 10, "strategy.name": "fedavg", "seed": 0}
WARDS = ["A&E", "Süd | `2`", "<b>north</b>"]


def trained(folder, overrides=None, **arguments):
    return run(folder / "run", QUICK | (overrides or {}), **arguments).folder


def admissions(count=400, seed=0):
    """Numbers, categories, dates and gaps, under names that could clash with ONNX's."""
    generator = np.random.default_rng(seed)
    age, marker = generator.normal(size=(2, count))
    minutes = generator.integers(0, 1_000_000, count).astype("timedelta64[m]")
    frame = pd.DataFrame(
        {
            "âge (years)": (55 + 10 * age).round(1),
            "_0": marker.round(3),
            "ward": generator.choice(WARDS, count),
            "came in": (np.datetime64("2023-01-01T00:00") + minutes).astype(str),
        }
    )
    frame.loc[:1, "ward"] = "rare"
    frame = frame.mask(generator.random(frame.shape) < 0.05)
    ill = age + marker + generator.logistic(size=count) > 1.5
    return frame.assign(label=np.where(ill, "ill", "well"))


def columns_for(model, frame):
    """As an application would take them from a DataFrame."""
    return {
        port.name: frame[port.name].fillna("").to_numpy(object)
        if port.type == "tensor(string)"
        else frame[port.name].to_numpy(np.float32)
        for port in onnxruntime.InferenceSession(model).get_inputs()
    }


def answers_of(model, feed):
    session = onnxruntime.InferenceSession(model)
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def check_agree(answers, predicted):
    """With the columns that `predict` gives."""

    def stacked(prefix):
        return np.column_stack([one for name, one in predicted.items() if name.startswith(prefix)])

    if "probabilities" not in answers:
        wanted = predicted["prediction"] if "prediction" in predicted else stacked("prediction(")
        assert np.ptp(wanted) > 0.01
        np.testing.assert_allclose(answers["prediction"], wanted, rtol=0, atol=1e-4)
    elif "shares" in answers:
        np.testing.assert_array_equal(answers["prediction"], predicted["prediction"])
        np.testing.assert_allclose(answers["shares"], stacked("share("), rtol=0, atol=1e-4)
    else:
        assert np.ptp(stacked("p("), 0).max() > 0.001
        np.testing.assert_allclose(answers["probabilities"], stacked("p("), rtol=0, atol=1e-4)
        assert list(answers["prediction"]) == list(map(str, predicted["prediction"]))
