"""A process that starts a local Ray, says its address, and stops it when its input closes.

So Ray starts while the driver is still loading torch and the data, and it ends with the driver,
even one that is killed. Given the address of a cluster, it only tries to attach: Ray can answer a
failed attempt by aborting the process, which must not be the driver.
"""

import logging
import os
import signal
import site
import sys
import tempfile
from pathlib import Path

import joblib

READY, FAILED = "ready ", "failed "
MAX_TEMP_PATH = 32
"""Ray adds some 70 characters to make a socket's path, which Unix limits to 103."""


def host_local_ray() -> None:
    with tempfile.TemporaryDirectory(prefix="fedthorn-") as home:
        # Without this file in its home, Ray probes the cloud providers' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        temp = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        os.environ.update(
            PYTHONUSERBASE=site.getuserbase(),
            HOME=home,
            RAY_TMPDIR=temp if len(os.fsencode(temp)) <= MAX_TEMP_PATH else "/tmp",
            RAY_worker_niceness="0",  # by default any other busy program starves the workers
            # Ours need the user's home, so workers that Ray started ahead would go unused.
            RAY_enable_worker_prestart="0",
            RAY_prestart_worker_first_driver="0",
        )
        import ray

        try:
            ray.init(
                "local",
                num_cpus=joblib.cpu_count(),  # Ray's own count ignores the CPU affinity
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print(f"{READY}{ray.get_runtime_context().gcs_address}", flush=True)
            sys.stdin.read()
        except (BrokenPipeError, KeyboardInterrupt):
            pass
        finally:
            ray.shutdown()


def try_cluster(address: str) -> None:
    import ray

    with ray.init(address, logging_level=logging.ERROR, log_to_driver=False):
        print(f"{READY}{address}", flush=True)


if __name__ == "__main__":
    try:
        host_local_ray() if sys.argv[1] == "local" else try_cluster(sys.argv[1])
    except Exception as error:
        print(f"{FAILED}{' '.join(str(error).split())}", flush=True)
