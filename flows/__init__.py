"""The command line, and the platform (Ray, Prefect and MLflow) on which it runs the stages of hfr_core."""

import atexit
import gc
import sys

# Every hfr command, server and worker imports this package first. With the default thresholds, garbage collection
# during the third-party imports and again at exit would take half of the start-up time.
gc.set_threshold(20_000, 10, 35)


@atexit.register
def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # Triton would report its uncollected objects as leaks
        gc.freeze()
