"""What a site can find out before a run: whether its data is sound, and whether it could join."""

from fedthorn.core.data.checks import Finding, check_classes, check_inputs
from fedthorn.core.data.examples import Examples
from fedthorn.core.transport.connection import FleetConnection, LinkDownError
from fedthorn.core.transport.protocol import RefusedError


def check_data(examples: Examples | None, origin: str | None) -> list[Finding]:
    """A shard of a named data set has no origin, and needs no check."""
    if examples is None or origin is None:
        return []
    return check_inputs(examples, origin) + check_classes(examples, origin)


def check_connection(connection: FleetConnection, signature: str) -> Finding | None:
    """A server that is not up yet is no fault of the site's, so that finding is not serious."""
    address = connection.address
    try:
        connection.join(signature, dry_run=True)
    except RefusedError as error:
        return Finding(f"{address} would refuse this site: {error}", serious=True)
    except LinkDownError as error:
        diagnosis = connection.diagnose()
        cause = diagnosis.cause if diagnosis else str(error)
        return Finding(
            f"cannot reach {address}: {cause}", bool(diagnosis and diagnosis.needs_operator)
        )
    finally:
        connection.close()
    return None
