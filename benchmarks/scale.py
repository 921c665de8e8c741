"""How time and memory grow: with clients, with those sampled, and with rounds."""

from harness import arguments, measure, mnist_pairs, ratio

options = arguments(__doc__, repeats=2)
# Batches of 6 are all that one of 10,000 clients can fill, so every run gets those.
ours = ["ours.py", *mnist_pairs(options.data), "strategy.name=fedavg", "train.batch_size=6"]
runs = measure(
    {
        "100": [*ours, "rounds=240"],
        "10,000": [*ours, "rounds=240", "federation.clients=10000"],
        "all sampled": [*ours, "rounds=24", "federation.per_round=100"],
    },
    options.repeats,
)
ratio("A round: 10,000 clients / 100", runs["10,000"], runs["100"], "round")
ratio("A round: 100 sampled / 10", runs["all sampled"], runs["100"], "round")

long = ["ours.py", "--memory", "rounds=2000", "train.steps=1", "attack.name=gaussian"]
(run,) = measure({"long": long}, 1)["long"]
ratio("Memory, MB: round 2,000 / round 500", [{"MB": run["late"]}], [{"MB": run["early"]}], "MB")
