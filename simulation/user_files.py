"""What the workers of a cluster lack of a user's own: code and weights."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from fedthorn.core.config.keys import code_files, code_names
from fedthorn.core.config.objects import find_object, is_object
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.earlier import start_files
from fedthorn.core.files import LOCAL_COPIES


@dataclass(frozen=True)
class UserFiles:
    files: dict[Path, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, scenario: Scenario, *, remote: bool) -> "UserFiles":
        """For a cluster: the `.py` files that it names, those beside them, and any weights."""
        for name, key in code_names(scenario).items():
            if is_object(name):
                _check_picklable(name, key)
        if not remote:
            return cls()
        folders = {file.parent for file in code_files(scenario)}
        paths = [path for folder in folders for path in folder.glob("*.py")]
        paths += start_files(scenario.model)
        return cls({path: path.read_bytes() for path in paths})

    def unpack(self) -> None:
        """Stand in for the files at those paths, which a worker may have in an older version."""
        if not (lacking := self.files.keys() - LOCAL_COPIES.keys()):
            return
        place = Path(tempfile.mkdtemp(prefix="fedthorn-"))
        atexit.register(shutil.rmtree, place)
        for path in lacking:
            LOCAL_COPIES[path] = place.joinpath(*path.parts[1:])
            LOCAL_COPIES[path].parent.mkdir(parents=True, exist_ok=True)
            LOCAL_COPIES[path].write_bytes(self.files[path])


def _check_picklable(name: str, key: str) -> None:
    try:
        cloudpickle.dumps(find_object(name), buffer_callback=lambda _: None)
    except Exception as error:
        problem = f"cannot be sent to Ray's workers ({error})"
        raise Problems((key, f'{problem}; engine="local" does without them')) from error
