"""Users' code and starting weights, for a cluster whose nodes do not share a file system."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.scenario_file import code_files
from fedthorn.core.files import LOCAL_COPIES


@dataclass(frozen=True)
class UserFiles:
    files: dict[Path, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, scenario: Scenario) -> "UserFiles":
        """The `.py` files that it names, those beside them, and `model.weights`."""
        folders = {file.parent for file in code_files(scenario)}
        paths = [path for folder in folders for path in folder.glob("*.py")]
        paths += [Path(scenario.model.weights)] if scenario.model.weights else []
        return cls({path: path.read_bytes() for path in paths})

    def unpack(self) -> None:
        """Stand in for the files at those paths, which a worker may have in an older version."""
        if all(path in LOCAL_COPIES for path in self.files):
            return
        place = Path(tempfile.mkdtemp(prefix="fedthorn-"))
        atexit.register(shutil.rmtree, place)
        for path, content in self.files.items():
            if path in LOCAL_COPIES:
                continue
            LOCAL_COPIES[path] = place.joinpath(*path.parts[1:])
            LOCAL_COPIES[path].parent.mkdir(parents=True, exist_ok=True)
            LOCAL_COPIES[path].write_bytes(content)
