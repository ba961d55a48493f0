import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def launch(*arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("devices.py"), *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment)


def finish(*processes):
    try:
        assert [process.wait(timeout=200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("axes", ["explicit", "auto"])
@pytest.mark.slow
def test_sharded_rows_particles_and_lanes(axes):
    finish(launch("one_process", axes))


@pytest.mark.slow
def test_inside_a_users_shard_map():
    finish(launch("manual_axes"))


@pytest.mark.slow
def test_interactions_on_several_devices():
    finish(launch("interactions"))


@pytest.mark.slow
def test_two_processes_with_a_checkpoint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    as_users_do = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "false"}  # it compares bit for bit
    finish(*[launch("two_processes", port, index, tmp_path, **as_users_do) for index in range(2)])
