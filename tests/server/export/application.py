"""An application that has only NumPy and onnxruntime: MODEL FEED.npz ANSWERS.npz."""

import sys

sys.modules.update(dict.fromkeys(["fedthorn", "torch", "onnx", "onnxscript"]))  # none imports

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

model, given, out = sys.argv[1:]
session, feed = onnxruntime.InferenceSession(model), np.load(given)
inputs = dict(zip(feed["names"], (feed[f"arr_{n}"] for n in range(len(feed) - 1)), strict=True))
answers = zip(session.get_outputs(), session.run(None, inputs), strict=True)
np.savez(
    out, **{port.name: one.astype(str) if one.dtype == object else one for port, one in answers}
)
