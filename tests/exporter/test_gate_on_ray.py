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

chunked.MOST_ROWS = 4096
folder, address = Path(sys.argv[1]), sys.argv[2]
job, out, book = Job.open(folder / "ckpt.pt"), folder / "release", shutil.copy(folder / "book.parquet", folder.parent)
assert build(job, out, "int8", ["cpu"]).released
(folder / "net.py").unlink(), (folder / "own_model_blocks.py").unlink(), (folder / "ckpt.pt").unlink()
for name, where in (("here", None), ("there", address)):
    verdict = gate(job, out, address=where)
    (folder / f"{name}.gate").write_text(verdict.model_dump_json(exclude={"latency", "files_gated", "earlier"}))
    (folder / f"{name}.monitor").write_text(monitor_release(out, Path(book), address=where).model_dump_json())
"""


def test_a_cluster_that_loses_a_worker_gives_the_verdict_of_one_process(cluster, environment, tmp_path):  # noqa: F811
    head, address = cluster
    assert {host.is_loopback for host in hosts_in_use(head)} == {True}
    folder = write_folder(tmp_path / "project", rows=40_000).parent
    command = [sys.executable, "-c", DRIVER, folder, address]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True, timeout=900)
    assert (tmp_path / "killed").exists()
    for kind, checked in (("gate", "audits"), ("monitor", "checks")):
        here, there = (json.loads((folder / f"{name}.{kind}").read_text()) for name in ("here", "there"))
        assert here[checked]
        assert there == here
