"""The data that a deployed server may use: its own, and never the sites'."""

from collections.abc import Iterator

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.sites import find_sites
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.groups import UnclearGroup
from fedthorn.core.data.load import OwnData, read_own
from fedthorn.core.data.overlap import seen_in
from fedthorn.core.errors import InputError
from fedthorn.core.text import list_names

NOT_THE_SITES = "a deployed server cannot take it from the sites' rows, which they train on"


def with_servers_data(scenario: Scenario) -> Scenario:
    """A file of all the sites' data serves the rehearsal. The server has no business with it."""
    data, problems = scenario.data, []
    if data.name is not None:
        return scenario
    if of_sites := bool(data.sites or data.split_by):
        if data.test is None:
            problems.append(("data.test", f"must be given, as the server's own: {NOT_THE_SITES}"))
        if data.validation_size and data.validation is None:
            problems.append(("data.validation_size", f"{NOT_THE_SITES}; give data.validation"))
    if topology_of(scenario).has_public_set and data.public is None:
        problems.append(("data.public", "must name data that may go into every assistant's kit"))
    if problems:
        raise Problems(*problems)
    if not of_sites and (not data.server_has_its_own or data.validation_size):
        return scenario
    group = _checked_beside_sites(scenario) or data.group
    return scenario.with_section("data", path=None, sites=None, group=group)


def _checked_beside_sites(scenario: Scenario) -> str | None:
    """Only now are both at hand, if ever. Gives the group, which only the sites' data may show."""
    readings = list(_readings(scenario))
    for sets in (read.sets for read in readings if "path" in read.sets):
        for key in sorted(sets.keys() & {"test", "validation"}):
            if len(places := seen_in(sets[key], sets["path"]).nonzero()[0]):
                numbers = list_names([str(place + 1) for place in places])
                shared = f"{len(places):,} of its {len(sets[key]):,} examples are the sites' too"
                cure = f"so its score would be too good; take out its examples {numbers}"
                raise Problems((f"data.{key}", f"{shared}, or of their groups, {cure}"))
    in_all = (
        read for read in readings if all(one.groups is not None for one in read.sets.values())
    )
    return next((read.group for read in in_all), None)


def _readings(scenario: Scenario) -> Iterator[OwnData]:
    """With all the sites' files, or with each that can be read: a site mends its own."""
    try:
        yield read_own(scenario, None, Earlier.of(scenario.model, None))
    except UnclearGroup:
        raise
    except InputError:
        sites = find_sites(scenario.data.sites) if scenario.data.sites else {}
        for location in sites.values() if len(sites) > 1 else ():
            yield from _readings(scenario.with_section("data", sites=[location]))
