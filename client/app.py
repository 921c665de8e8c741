"""The one ClientApp, which runs in every engine and in deployment."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedthorn.client.assistant import Assistant
from fedthorn.client.sealing import Keys, Sealer
from fedthorn.client.site import Site


def make_client_app(find_site: Callable[[Context], Site], keys: Keys | None = None) -> ClientApp:
    """`find_site` says which client a node is. With `keys`, its updates are masked.

    The app raises `Silence` to send no reply.
    """
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        site = find_site(context)
        if keys is None:
            return site.train(message)
        sealer = Sealer.of(message, site.learner, keys.helper, keys.run)
        return sealer.sealed(message, site.train(message), site.client, keys.own)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return find_site(context).evaluate(message)

    return app


def make_assistant_app(assistant: Assistant, devices_of: Callable[[int], Grid]) -> ClientApp:
    """The ClientApp of a FedTA assistant, whose number is its node's id."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return assistant.train(message, context.node_id, devices_of(context.node_id))

    return app
