"""Stops Flower, Ray, MLflow, onnxruntime and the model hubs' libraries from calling other hosts."""

import os

QUIET_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # or else transformers asks the hub to convert a model
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def stay_offline() -> None:
    """Call before importing Flower or MLflow, which read their switches once."""
    os.environ.update(QUIET_ENVIRONMENT)
