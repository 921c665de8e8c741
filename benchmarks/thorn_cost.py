"""A simulated round of Thorn beside one of ToFi: Fashion-MNIST, Dirichlet 0.5, 10 of 100."""

from harness import arguments, measure, ratio

from fedthorn.core.data.named import load_named

options = arguments(__doc__)
load_named("fashion-mnist", options.data)
ours = [
    "ours.py",
    "data.name=fashion-mnist",
    f"data.dir={options.data}",
    "data.partition=dirichlet",
    "evaluate_every=9999",
]
for model, rounds in [("mlp", 150), ("lenet", 30)]:
    setting = [*ours, f"model.name={model}", f"rounds={rounds}"]
    runs = measure(
        {rule: [*setting, f"strategy.name={rule}"] for rule in ("thorn", "tofi")}, options.repeats
    )
    ratio(f"A round with {model}: thorn / tofi", runs["thorn"], runs["tofi"], "round")
