"""`fedthorn server`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.api.progress import Record, headline, print_description, print_summary, round_progress
from fedthorn.cli.service import KitFolder, Listen, say, service
from fedthorn.cli.simulate import Overrides
from fedthorn.core.metrics import leading_metric
from fedthorn.core.wire.reasons import NO_REPLY, PASSED_OVER, gist
from fedthorn.server.report import write_report
from fedthorn.server.run_folder import RunFolder


def server(
    kit: KitFolder,
    out: Annotated[Path, typer.Option(help="The run folder.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    overrides: Overrides = None,
    listen: Listen = None,
) -> None:
    """Run a federation. Clients may join before or after it starts."""
    with service("stopped; to go on, run the same command with --resume"):
        from fedthorn.server.deploy.plan import ServerPlan

        folder = RunFolder(out)
        folder.check(resume)
        plan = ServerPlan.read(kit, overrides=overrides or [], listen=listen, notify=say)

        from fedthorn.server.deploy.serve import serve

        title = plan.scenario.strategy.name.rpartition(":")[2]
        tell_of_clients = client_news(plan.client_names)
        with ExitStack() as bar:
            show_progress = bar.enter_context(round_progress(title, plan.scenario.rounds))

            def on_round(record: Record) -> None:
                tell_of_clients(record)
                show_progress(record)

            def on_finish(summary: Record) -> None:
                bar.close()
                print_summary(summary, write_report(out))

            serve(
                plan,
                folder,
                resume=resume,
                on_round=on_round,
                on_start=print_description,
                on_finish=on_finish,
                notify=say,
            )


def client_news(names: Callable[[], Mapping[int, str]]) -> Callable[[Record], None]:
    """Tells when a client's standing changes, and what the sites say of the model."""
    standing: dict[str, str] = {}

    def tell(record: Record) -> None:
        name_of, prefix = names(), f"round {record['round']}:"
        assistants = record.get("tiers", {}).get("assistants", [])
        outcomes = [(f"assistant-{one['id']}", one["reason"]) for one in assistants]
        outcomes += [(name_of.get(c["id"], str(c["id"])), c["reason"]) for c in record["clients"]]
        for name, reason in outcomes:
            # Neither the same reason with other figures is news, nor that another was picked.
            said = "" if reason is None or reason in PASSED_OVER else gist(reason)
            if said != standing.get(name, ""):
                news = {"": "is accepted again", NO_REPLY: "did not reply in time"}
                say(f"{prefix} {name} {news.get(said, f'is refused: {reason}')}")
            standing[name] = said
        if sites := record.get("sites"):
            claims = ", ".join(
                f"{name_of.get(site['id'])} {headline(site, leading_metric(record))}"
                for site in sites
            )
            say(f"{prefix} on their own data, sites report: {claims}")

    return tell
