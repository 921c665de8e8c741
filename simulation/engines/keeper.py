"""A process that starts a local Ray, says its address, and stops it when its input closes.

So Ray starts while the driver is still loading torch and the data, and it ends with the driver,
even one that is killed.
"""

import logging
import os
import signal
import site
import sys
import tempfile
from pathlib import Path

PREFIX = "address "


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="fedthorn-") as home:
        # Without this file in its home, Ray probes the cloud providers' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(
            # Workers still find the user's packages and cached models.
            PYTHONUSERBASE=site.getuserbase(),
            XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            HOME=home,
            RAY_worker_niceness="0",  # by default any other busy program starves the workers
        )
        import ray

        try:
            ray.init(
                "local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
            )
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print(f"{PREFIX}{ray.get_runtime_context().gcs_address}", flush=True)
            sys.stdin.read()
        except (BrokenPipeError, KeyboardInterrupt):
            pass
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
