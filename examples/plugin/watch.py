"""An observer of your own. In this folder:

fedthorn simulate --set 'observers=["watch:Refusals"]'
"""

from fedthorn.api import Observer, RoundRecord, RunStart


class Refusals(Observer):
    """Keeps a table of the refused updates in the run folder."""

    def on_start(self, run: RunStart) -> None:
        self.file = run.folder / "refusals.tsv"
        if not self.file.exists():
            self.file.write_text("round\tclient\tcode\n")

    def on_round(self, record: RoundRecord) -> None:
        with self.file.open("a") as table:
            for client in record.clients:
                if client.refused:
                    print(record.round, client.id, client.code, sep="\t", file=table)
