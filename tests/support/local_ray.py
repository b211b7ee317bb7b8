"""A real Ray cluster, which is started here and kept to the loopback interface."""

import ipaddress
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

HEAD = """
import sys, ray
with ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=10**8,
              log_to_driver=False, _temp_dir=sys.argv[1]) as cluster:
    print(cluster.address_info["gcs_address"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def environment(tmp_path):
    # With no launcher's config in its home, Ray probes the clouds' metadata services, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Ray binds to loopback alone when it is told not to form a cluster of several hosts, on Linux too.
    keys = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}
    keys["ORT_DISABLE_TELEMETRY"] = "1"
    return os.environ | keys | {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def cluster(environment, tmp_path):
    """The head's process and address. The first worker that runs the model kills itself."""
    environment = environment | {"KILL_FIRST_WORKER": str(tmp_path / "killed")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as short_path,  # Ray's sockets need one
        subprocess.Popen([sys.executable, "-c", HEAD, short_path], env=environment, cwd=tmp_path, **pipes) as head,
    ):
        yield psutil.Process(head.pid), head.stdout.readline().strip()


def hosts_in_use(head):
    connections = [found for process in (head, *head.children(recursive=True)) for found in process.net_connections()]
    hosts = {ipaddress.ip_address(end.ip) for found in connections for end in (found.laddr, found.raddr) if end}
    return {getattr(host, "ipv4_mapped", None) or host for host in hosts}
