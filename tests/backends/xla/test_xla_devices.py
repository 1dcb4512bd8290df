"""JAX fixes its number of devices when it starts, so each test here runs others in a process of their own."""

import os
import re
import subprocess
import sys

import pytest
from support.oracle import ROOT

pytest.importorskip("jax")

SEVERAL_DEVICES = "tests/backends/xla/several_devices.py"


def run_tests(devices, *arguments):
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, env=os.environ | flags, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout)


def test_three_devices():
    run_tests(3, SEVERAL_DEVICES)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 4, 8])
def test_other_numbers_of_devices(devices):
    run_tests(devices, SEVERAL_DEVICES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "end_to_end/test_cases",
        "end_to_end/test_random_programs",
        "runtime/test_residency",
        "runtime/test_stopping",
    ],
)
def test_the_tests_of_any_device_on_three(name):
    run_tests(3, "-p", "support.tiny_slabs", f"tests/{name}.py", "-k", "jax:cpu")
