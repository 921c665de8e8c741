"""A whole deployment on loopback: the server and every client of these kits."""

import subprocess
import sys
from pathlib import Path

kits, out = map(Path, sys.argv[1:])
fedthorn = Path(sys.executable).with_name("fedthorn")
commands = [[fedthorn, "server", kits / "server", "--out", out]]
commands += [[fedthorn, "client", kit] for kit in sorted(kits.glob("client-*"))]
parties = [subprocess.Popen(command) for command in commands]
sys.exit(max(abs(party.wait()) for party in parties))
