"""The sweep on a real Ray cluster, which this test starts and keeps to the loopback interface."""

import subprocess
import sys

import pytest
from local_ray import cluster, environment, hosts_in_use  # noqa: F401
from own_model import write_folder

from sparsegate.exporter.sweep.results import Sweep

pytestmark = pytest.mark.slow

DRIVER = """
import sys
from pathlib import Path
from sparsegate.exporter.job import Job
from sparsegate.exporter.sweep.run import run_sweep
from sparsegate.exporter.sweep.settings import SweepSettings

folder, address = Path(sys.argv[1]), sys.argv[2]
job = Job.open(folder / "ckpt.pt")
settings = SweepSettings(("lottery:2",), seeds=2, rounds=1, target="onnxruntime")
run_sweep(job, folder / "here", settings)

def hide_the_files_from_the_workers(stage, done):
    if stage.endswith("trials"):
        for path in [*folder.glob("*.py"), *folder.glob("*.pt"), *folder.glob("*.parquet")]:
            path.unlink()

run_sweep(job, folder / "there", settings, address, hide_the_files_from_the_workers)
"""


def test_a_cluster_that_loses_a_worker_gives_what_this_process_gives(cluster, environment, tmp_path):  # noqa: F811
    head, address = cluster
    assert address.startswith("127.0.0.1:")
    assert {host.is_loopback for host in hosts_in_use(head)} == {True}
    folder = write_folder(tmp_path / "project").parent
    with (folder / "ckpt.toml").open("a") as config:
        config.write('initial_weights = "init.pt"\n')
    subprocess.run(
        [sys.executable, "-c", DRIVER, folder, address], env=environment, cwd=tmp_path, check=True, timeout=900
    )
    assert (tmp_path / "killed").exists()
    assert not (folder / "net.py").exists()
    here, there = Sweep.read(folder / "here"), Sweep.read(folder / "there")
    assert len(there.points) == 2
    assert all(answer.comparisons for answer in there.answers)
    assert there == here
