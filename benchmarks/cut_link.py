"""How much of a 500 MB upload is sent after the link, cut at its half, has returned."""

import asyncio
import os
import tempfile
from pathlib import Path

from parties import HERE, TIMEOUT_SECONDS, Parties, free_port

PARAMETERS = 125_000_000
SIZE = 4 * PARAMETERS
MODEL = f"{HERE}/contenders/sized.py:perceptron"
SCENARIO = f"""
rounds = 1
[data]
partition = "iid"
[model]
name = "{MODEL}"
[train]
steps = 1
[federation]
clients = 1
[strategy]
name = "fedavg"
"""


async def relayed_bytes(parties: Parties) -> int:
    """Runs a real client through a relay that drops its link once, and counts what follows."""
    sent, cut_at, port = 0, None, free_port()

    async def copy(source, sink, upwards: bool) -> None:
        nonlocal sent, cut_at
        while chunk := await source.read(1 << 16):
            sent += upwards * len(chunk)
            if cut_at is None and sent > SIZE / 2:
                cut_at = sent
                break
            sink.write(chunk)
            await sink.drain()
        sink.transport.abort()

    async def relay(reader, writer) -> None:
        from_server, to_server = await asyncio.open_connection(*parties.address.split(":"))
        ways = copy(reader, to_server, True), copy(from_server, writer, False)
        await asyncio.gather(*ways, return_exceptions=True)

    client = ("fedthorn", "client", parties.clients[0])
    with parties.serving("run") as server:
        await asyncio.start_server(relay, "127.0.0.1", port)
        await asyncio.to_thread(parties.run, *client, address=f"127.0.0.1:{port}", model=MODEL)
        server.wait(TIMEOUT_SECONDS)
    parties.records("run", 1)
    return sent - cut_at


os.environ["PARAMETERS"] = str(PARAMETERS)
with tempfile.TemporaryDirectory() as folder:
    after = asyncio.run(relayed_bytes(Parties(Path(folder), SCENARIO)))
print(f"After a cut at half of {SIZE / 1e6:.0f} MB, {after / SIZE:.1%} of it was sent.")
