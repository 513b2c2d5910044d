"""Creation of ONNX Runtime sessions."""

import os
from typing import Any


def create_onnx_session(model: bytes) -> Any:
    """Return a CPU session without logging or telemetry. It has one thread, because images run in parallel."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the CLI sets it too, but library users bypass the CLI
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
