"""`gate` and `monitor` on a local Ray cluster."""

import json
import subprocess
import sys

import pytest
from local_ray import cluster, environment, hosts_in_use  # noqa: F401
from own_model import write_folder

pytestmark = pytest.mark.slow

DRIVER = """
import shutil, sys
from pathlib import Path
from sparsegate.exporter import chunked
from sparsegate.exporter.job import Job
from sparsegate.exporter.monitor import monitor_release
from sparsegate.exporter.pipeline.build import build
from sparsegate.exporter.pipeline.regate import gate
from sparsegate.exporter.progress import silent

chunked.MOST_ROWS = 4096
folder, address = Path(sys.argv[1]), sys.argv[2]
job, out, book = Job.open(folder / "ckpt.pt"), folder / "release", shutil.copy(folder / "book.parquet", folder.parent)
assert build(job, out, "int8", ["cpu"]).released

def hide_the_files_from_the_workers(stage, done):
    for path in [*folder.glob("*.py"), *folder.glob("*.pt"), *folder.glob("*.parquet")]:
        path.unlink()

for name, where, progress in (("here", None, silent), ("there", address, hide_the_files_from_the_workers)):
    verdict = gate(job, out, (), progress, where)
    (folder / f"{name}.gate").write_text(verdict.model_dump_json(exclude={"latency", "latency_pnl", "edge"}))
    (folder / f"{name}.monitor").write_text(monitor_release(out, Path(book), address=where).model_dump_json())
"""


def test_a_cluster_that_loses_a_worker_gives_the_verdict_of_one_process(cluster, environment, tmp_path):  # noqa: F811
    head, address = cluster
    assert {host.is_loopback for host in hosts_in_use(head)} == {True}
    folder = write_folder(tmp_path / "project", rows=40_000).parent
    command = [sys.executable, "-c", DRIVER, folder, address]
    ran = subprocess.run(command, env=environment, cwd=tmp_path, check=True, timeout=900, stdout=subprocess.PIPE)
    assert not ran.stdout
    assert (tmp_path / "killed").exists()
    for kind, checked in (("gate", "audits"), ("monitor", "checks")):
        here, there = (json.loads((folder / f"{name}.{kind}").read_text()) for name in ("here", "there"))
        assert here[checked]
        assert there == here
