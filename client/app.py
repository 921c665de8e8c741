"""The one ClientApp, which runs in every engine and in deployment."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedthorn.client.assistant import Assistant
from fedthorn.client.attacks import Silence
from fedthorn.client.site import Site

__all__ = ["Silence", "make_assistant_app", "make_client_app"]


def make_client_app(find_site: Callable[[Context], Site]) -> ClientApp:
    """`find_site` says which client a node is. The app raises `Silence` to send no reply."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return find_site(context).train(message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return find_site(context).evaluate(message)

    return app


def make_assistant_app(find_assistant: Callable[[Context], Assistant]) -> ClientApp:
    """The same for a FedTA assistant."""
    app = ClientApp()
    app.train()(lambda message, context: find_assistant(context).train(message))
    return app
