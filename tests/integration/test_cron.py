"""Validation of the cron expression of `hfr schedule`."""

from datetime import UTC

import pytest

from flows.pipelines.schedule import compute_first_run_time
from hfr_core import HfrError


@pytest.mark.parametrize("cron", ["nightly", "0 25 * * *", "0 3 31 2 *"])
def test_invalid_cron_expression_is_rejected(cron):
    with pytest.raises(HfrError, match="cron") as error:
        compute_first_run_time(cron, "UTC")
    assert repr(cron) in str(error.value)


def test_cron_expression_uses_its_time_zone():
    assert compute_first_run_time("0 3 * * *", "Asia/Tokyo").astimezone(UTC).hour == 18
