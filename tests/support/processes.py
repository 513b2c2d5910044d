"""Inspecting subprocesses, and waiting for conditions."""

import time
from contextlib import suppress

import psutil

LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
MAX_POLLING_CPU_FRACTION = 0.2


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def filter_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def find_descendants(process, title_prefix):
    """Return the running descendants of `process` whose command line starts with `title_prefix`."""
    matches = []
    for descendant in filter_running(list_descendants(process)):
        with suppress(psutil.Error):
            if " ".join(descendant.cmdline()).startswith(title_prefix):
                matches.append(descendant)
    return matches


def list_listening_addresses(processes):
    addresses = set()
    for process in filter_running(processes):
        with suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return addresses


def assert_listens_on_loopback_only(process, expected_ports):
    """Assert that `process` and its descendants listen on `expected_ports`, and on no address but loopback."""
    addresses = list_listening_addresses([psutil.Process(process.pid), *list_descendants(process)])
    assert expected_ports
    assert set(expected_ports) <= {address.port for address in addresses}
    assert {address for address in addresses if address.ip not in LOOPBACK_ADDRESSES} == set()


def wait_until(condition, timeout=120, interval=0.01):
    """Call `condition` until it is true, and fail after `timeout` seconds.

    Calls are at least `interval` seconds apart, and further if they would use over MAX_POLLING_CPU_FRACTION of a core.
    """
    deadline, cpu_start = time.monotonic() + timeout, time.thread_time()
    while not condition():
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(max(interval, (time.thread_time() - cpu_start) / MAX_POLLING_CPU_FRACTION))
        cpu_start = time.thread_time()
