"""The checks that each real site of a simulation would make of its own data."""

from pathlib import Path

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.checks import Finding, check_classes, check_inputs, profiled
from fedthorn.core.data.sources import Rows
from fedthorn.core.data.splits import Splits


def check_sites(scenario: Scenario, splits: Splits, shards: list[Rows]) -> list[Finding]:
    data, sites = scenario.data, splits.sites
    if sites is None:  # random shares of one file have nothing to tell apart
        return check_inputs(splits.train, Path(data.path).name) if data.path and data.test else []

    findings = []
    for number, (name, file) in enumerate(zip(sites.names, sites.files, strict=True)):
        examples, origin = splits.train.subset(shards[number]), f"site {name} ({Path(file).name})"
        # A site's own rows among the server's would vouch for its mistakes.
        others = [
            one.subset((sites.of_row[one.rows] != number).nonzero()[0])
            if one.source is splits.train.source
            else one
            for one in splits.servers_sets
        ]
        cut_from_sites = any(one.source is splits.train.source for one in splits.servers_sets)
        others = [one for one in others if len(one)] if cut_from_sites else []
        findings += check_inputs(examples, origin, profiled(others) if others else ())
        findings += check_classes(examples, origin)
    # Beside a site that is wrong in a column, the others look unusual in it.
    serious = [finding for finding in findings if finding.serious]
    explained = {finding.column for finding in serious}
    return serious + [finding for finding in findings if finding.column not in explained]
