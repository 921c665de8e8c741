"""The report on one run, finished or not."""

from collections.abc import Sequence

import numpy as np
from rich.filesize import decimal

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.stored import read_stored
from fedthorn.core.metrics import METRICS, OF_ATTACKS, SHOWN, leading_metric
from fedthorn.core.text import list_names
from fedthorn.core.training.site_scores import TITLES
from fedthorn.server import succession, trials
from fedthorn.server.purify.account import before_and_after, effort, why_not
from fedthorn.server.records import Record, Roster, RoundRecord
from fedthorn.server.report import plots
from fedthorn.server.report.page import Chart, Page, Section
from fedthorn.server.report.tier import Tier
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.summary import traffic_of

MOST_CURVES = 12


def run_page(folder: RunFolder) -> Page:
    scenario = read_stored(folder.scenario_file)
    summary = folder.summary_if_any()
    records, roster = folder.rounds(), folder.roster()
    folder.check_rounds(len(records), summary.get("rounds", 0))
    clients = Tier("client", [one.clients for one in records], roster.names, scenario.attackers)
    assistants = [one.assistants for one in records]
    sections = [_findings(roster), *_beside_earlier(summary), *_purified(summary)]
    sections.append(_learning(records, clients))
    sections += _risk_groups(summary, folder) + clients.sections() + [_trials(records, clients)]
    sections += Tier("assistant", assistants, {}, scenario.attacking_assistants).sections()
    if roster.labels and clients.order:
        counts = np.array(roster.labels)[clients.order]
        shares = counts / counts.sum(1, keepdims=True).clip(min=1)
        mix = plots.label_mix(shares, clients.labels, clients.guilty, folder.schema().classes or [])
        sections.append(Section("Label mix", "What each client holds.", Chart("labels", mix)))
    sections += [_recall(summary), *(_by_part(summary, one) for one in ("class", "output"))]
    sections += [_sites(records, clients), _personal(summary, folder, clients), *_cost(records)]
    sections.append(Section("Scenario", code=_shareable(folder)))
    filled = [one for one in sections if len(one.table) != 1]  # a header alone says nothing
    facts = _facts(scenario, records, summary)
    return Page(folder.path.resolve().name, _subtitle(scenario), facts, filled)


def axis_of(figure: str) -> str:
    return f"test {SHOWN[figure].heading}"


def curve_of(records: Sequence[RoundRecord], figure: str, *path: str) -> dict[int, float]:
    """A figure by round, in the unit that is shown. `path` leads to it within a record."""
    curve = {}
    for record in records:
        holder = record.figures
        for key in path:
            holder = holder.get(key, {})
        if holder.get(figure) is not None:
            curve[record.round] = SHOWN[figure].scaled(holder[figure])
    return curve


def _subtitle(scenario: Scenario) -> str:
    attack, federation = scenario.attack, scenario.federation
    rule, model = (part.name.rpartition(":")[2] for part in (scenario.strategy, scenario.model))
    groups = [f"{one.fraction:.0%} {one.name.rpartition(':')[2]}" for one in attack.groups]
    threat = ", ".join(groups) or "no attack"
    size = f"{federation.per_round} of {federation.clients} clients a round"
    return " · ".join([rule, scenario.data.name or "own data", model, size, threat])


def _facts(scenario: Scenario, records: Sequence[RoundRecord], summary: Record) -> dict[str, str]:
    latest = summary or next((one.figures for one in reversed(records) if one.figures), {})
    facts = {
        "Rounds": f"{len(records)}" if summary else f"{len(records)} of {scenario.rounds} so far"
    }
    leading = leading_metric(latest)
    for name in dict.fromkeys([leading, *SHOWN]):
        if latest.get(name) is not None and (name == leading or name != "loss"):
            shown = SHOWN[name]
            facts[f"Test {shown.title}"] = shown.text(latest[name])
            if name == leading and latest.get("interval"):
                facts["Its 95% interval"] = " to ".join(map(shown.text, latest["interval"]))
    for name in OF_ATTACKS.keys() & summary.get("clean_model", {}):
        facts[f"{SHOWN[name].title.capitalize()} on a clean model"] = (
            f"{summary['clean_model'][name]:.1%}"
        )
    if "best_round" in summary:
        facts["Kept"] = f"round {summary['best_round']}"
    if summary.get("threshold") is not None:
        facts["Threshold"] = f"{summary['threshold']:.3g}"
    if secure := summary.get("secure"):
        facts["Secure sums"] = f"{secure['sums']:,}"
        facts["Most numbers learnt of a site"] = f"{max([0, *secure['numbers_learnt'].values()]):,}"
    return facts


def _findings(roster: Roster) -> Section:
    rows = [["Warning" if one.serious else "Note", one.text] for one in roster.findings]
    text = "A warning is probably a mistake in the data. A note may well be an honest difference."
    return Section("Checks of the sites' data", text, table=[["", "Finding"], *rows])


def _beside_earlier(summary: Record) -> list[Section]:
    if not (old := summary.get("from_run")):
        return []
    text = (
        f"The run started from {succession.whose(summary)}, and both are scored on this run's "
        f"{old['examples']:,} test examples. Change in {METRICS[old['metric']].title}: "
        f"{succession.change(summary)}."
    )
    if classes := old["new_classes"]:
        text += f" The earlier model had no class {list_names(classes)}, so it misses those."
    return [Section("Beside the earlier model", text, table=succession.rows(summary))]


def _purified(summary: Record) -> list[Section]:
    if "not_purified" in summary:
        return [Section("Not purified", f"The model is as it was trained: {why_not(summary)}.")]
    if "purified" not in summary:
        return []
    rows = [[title, *map(shown.text, pair)] for title, shown, *pair in before_and_after(summary)]
    text = f"The model was {', and '.join(effort(summary))}. The rounds below come before that."
    return [Section("Purified", text, table=[["Test", "Before", "After"], *rows])]


def _trials(records: Sequence[RoundRecord], clients: Tier) -> Section:
    evidence = "Explained", "Obeyed", "At half", "Falsity"
    rows = [["Round", "Bloc", "Class", *evidence, "Verdict", "Convicted"]]
    for number, one in ((one.round, one.trial) for one in records if one.trial):
        bloc, convicted = (
            list_names([*map(clients.name, n)]) for n in (one.clients, one.convicted)
        )
        shares = (f"{share:z.0%}" for share in (one.obeyed, one.obeyed_at_half))
        figures = f"{one.explained:.2f}", *shares, f"{one.falsity:z.1f}"
        verdict = "backdoor" if one.confirmed else "cleared"
        rows.append([str(number), bloc, str(one.target), *figures, verdict, convicted])
    text = (
        "Thorn reads from a bloc's summed update which change of the inputs it teaches. Explained "
        "is the update's cosine with that lesson, and obeyed the share of other classes' examples "
        "that the change turns, at its full size and at half. Falsity is the evidence of false "
        "labels, in standard errors."
    )
    found = trials.told(trials.findings(records), {str(n): clients.name(n) for n in clients.order})
    text += "".join(f" {one[0].upper()}{one[1:]}." for one in found)
    return Section("Trials of blocs", text, table=rows)


def _learning(records: Sequence[RoundRecord], clients: Tier) -> Section:
    if not (last := next((record for record in reversed(records) if record.figures), None)):
        return Section("Learning", "No round has been evaluated yet.")
    figure = leading_metric(last.figures)
    models = {
        clients.name(int(name[5:])) if name.startswith("site-") else name: curve_of(
            records, figure, "models", name
        )
        for name in list(last.figures.get("models", []))[:MOST_CURVES]
    }
    lines = dict(models) or {"test": curve_of(records, figure)}
    lines["validation"] = curve_of(records, figure, "validation")
    if SHOWN[figure].in_percent:
        lines |= {one.title: curve_of(records, name) for name, one in OF_ATTACKS.items()}
    drawn = plots.curves({"": {name: [one] for name, one in lines.items() if one}}, axis_of(figure))
    rows = [[name, f"{curve.get(last.round, np.nan):.4g}"] for name, curve in models.items()]
    table = [["Model, in the last round", axis_of(figure)], *rows] if rows else []
    return Section("Learning", chart=Chart("learning", drawn), table=table)


def _recall(summary: Record) -> Section:
    rows = [[name, f"{share:.1%}"] for name, share in summary.get("recall", {}).items()]
    return Section("Recall by class", table=[["Class", "Recall"], *rows])


def _by_part(summary: Record, part: str) -> Section:
    parts = summary.get(f"by_{part}", {})
    shown = {name: METRICS[name] for figures in parts.values() for name in figures}
    rows = [
        [label, *(metric.text(figures[name]) for name, metric in shown.items())]
        for label, figures in parts.items()
    ]
    header = [part.capitalize(), *(one.title for one in shown.values())]
    return Section(f"By {part}", table=[header, *rows])


def _risk_groups(summary: Record, folder: RunFolder) -> list[Section]:
    if not (curves := summary.get("kaplan_meier")):
        return []
    times, groups = curves["times"], curves["groups"]
    shares = {name: group["survival"] for name, group in groups.items()}
    drawn = plots.survival_curves(times, shares, folder.schema().label or "time")
    places = range(0, len(times), 10 if len(times) <= 60 else 20)[1:]  # those times are rounder
    table = [["Group", "Examples", "Events", *(f"At risk at {times[n]:g}" for n in places)]]
    for name, group in groups.items():
        counts = [group["examples"], group["events"], *(group["at_risk"][n] for n in places)]
        table.append([name, *(f"{count:,}" for count in counts)])
    text = "Kaplan-Meier curves of the test set, cut into thirds by the model's risk."
    return [Section("Survival by risk group", text, Chart("survival", drawn), table)]


def _sites(records: Sequence[RoundRecord], clients: Tier) -> Section:
    figures = next((one.figures for one in reversed(records) if one.figures.get("sites")), {})
    sites, leading = figures.get("sites", []), leading_metric(figures)
    wanted = dict.fromkeys(["examples", leading, *METRICS])
    keys = [key for key in wanted if any(key in site for site in sites)]
    rows = [
        [clients.name(s["id"]), *(f"{s[k]:.4g}" if k in s else "" for k in keys)] for s in sites
    ]
    text = "On their own held-out data. These are claims, and the defence never uses them."
    return Section("What the sites report", text, table=[["Client", *keys], *rows])


def _personal(summary: Record, folder: RunFolder, clients: Tier) -> Section:
    sites = folder.site_scores() if "personal" in summary else {}
    metric, rows = leading_metric(summary), []
    shown = METRICS[metric]
    for client, scores in ((n, one) for n, one in sites.items() if one.models):
        shared, own = (scores.models[kind][metric] for kind in ("shared", scores.uses))
        row = [clients.name(client), f"{scores.examples:,}", TITLES[scores.uses]]
        span = shown.span(own.interval_over(shared)) if own is not shared else ""
        rows.append([*row, shown.text(shared.value), shown.text(own.value), span])
    header = ["Client", "Examples", "Uses", "Shared", "In use", "95% interval of the difference"]
    text = f"In {shown.title}, on each site's held-out examples. Those also judged its tuning."
    return Section("The sites' own models", text, table=[header, *rows])


def _cost(records: Sequence[RoundRecord]) -> list[Section]:
    if not records:
        return []
    hops = {"All": traffic_of(records)}
    if tiers := [record.tiers for record in records if record.tiers]:
        hops["Server and assistants"] = traffic_of([one.server for one in tiers])
        hops["Assistants and devices"] = traffic_of([one.devices for one in tiers])
    table = [["Traffic", "Up", "Down", "Up a round", "Down a round"]]
    for name, traffic in hops.items():
        totals = traffic.values()
        table.append([name, *map(decimal, [*totals, *(total // len(records) for total in totals)])])
    seconds = [record.seconds for record in records]
    text = (
        f"The rounds took {sum(seconds):.1f} s without evaluation: "
        f"a median of {np.median(seconds):.3g} s, and at most {max(seconds):.3g} s."
    )
    return [Section("Bytes and time", text, table=table)]


def _shareable(folder: RunFolder) -> str:
    """Reports get passed around, and the server's seed is a secret."""
    lines = folder.scenario_file.read_text(encoding="utf-8").splitlines()
    return "\n".join(line for line in lines if not line.startswith("server_seed"))
