"""Every client in this process, one after the other. It never imports Ray."""

from flwr.serverapp import ServerApp

from fedthorn.simulation.population import Population


def run(app: ServerApp, population: Population, workers: int | None) -> None:
    population.serve(app, population.answer)
