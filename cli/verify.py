"""`fedthorn verify`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.api.console import messages, results
from fedthorn.server.run_folder import RunFolder


def verify(
    run: Annotated[Path, typer.Argument(help="The folder of a deployed run.")],
    kit: Annotated[Path, typer.Option(help="Any kit of that federation, for its CA.")],
    site: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A site's --out, to check against the log.")
    ] = None,
    helper: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The helper's --out, to check likewise.")
    ] = None,
) -> None:
    """Check a run's audit log and files, and a site's receipts and model."""
    from fedthorn.core.audit.chain import BrokenRecord
    from fedthorn.core.kits.kit import Kit
    from fedthorn.server.verify import Audit
    from fedthorn.server.verify_helper import check_helper

    trusted = Kit.open(kit, "client", "server", "assistant", "authority", "helper")
    try:
        audit = Audit.read(RunFolder(run), trusted)
        lines = [
            *audit.check_log(),
            *audit.check_files(),
            *(audit.check_site(site) if site else ()),
            *(check_helper(audit, helper, trusted) if helper else ()),
        ]
    except BrokenRecord as error:
        messages.print(f"Not verified: {error}")
        sys.exit(1)
    results.print(*lines, "Verified.", sep="\n")
