"""One experiment from launch to exit, beside ByzFL: MNIST, mlp, 3 of 10 sending noise."""

from harness import arguments, measure, median, mnist_pairs, ratio

ROUNDS = 300

options = arguments(__doc__, repeats=4)
pairs = ["federation.clients=10", "attack.name=gaussian", "strategy.name=trimmed-mean"]
runs = measure(
    {
        "ours": ["ours.py", "--report", *mnist_pairs(options.data), *pairs, f"rounds={ROUNDS}"],
        "byzfl": ["byzfl_run.py", options.data, ROUNDS],
    },
    options.repeats,
)
ratio(f"{ROUNDS} rounds, launch to exit: ByzFL / FedThorn", runs["byzfl"], runs["ours"], "whole")
print(*(f"{name} reaches {median(one, 'accuracy'):.1%}" for name, one in runs.items()), sep=", ")
