"""`sparsegate doctor`."""

from typing import TYPE_CHECKING

from sparsegate.engines.errors import HostLacks
from sparsegate.exporter.cli.options import TargetNames
from sparsegate.exporter.cli.terminal import say

if TYPE_CHECKING:
    from sparsegate.engines.host.diagnosis import CheckResult


def doctor(targets: TargetNames = None) -> None:
    """Check that this host can build its targets, and say what to install. On a GPU, run a small sparse plan."""
    from sparsegate.engines.host import trial
    from sparsegate.engines.host.diagnosis import NEED_A_GPU, CheckResult, default_targets, diagnose
    from sparsegate.engines.targets import backend

    names = list(dict.fromkeys(targets or default_targets()))
    for name in names:
        backend(name)  # refuses an unknown one
    blocked = {target for finding in diagnose(names) for target in _show(finding).blocks}
    if "tensorrt" in names and "tensorrt" not in blocked:
        blocked.update(_show(CheckResult.of("Sparse plan", lambda: trial.run("tensorrt"), ["tensorrt"])).blocks)
    if ready := [name for name in names if name not in blocked]:
        say(f"\nThis host can build {', '.join(ready)}.", "bold green")
    if not targets and NEED_A_GPU.isdisjoint(names):
        say("No NVIDIA GPU is in sight. If there should be one, run: sparsegate doctor --target tensorrt")
    if blocked:
        raise HostLacks(f"this host cannot build {', '.join(name for name in names if name in blocked)}")


def _show(finding: "CheckResult") -> "CheckResult":
    say(f"{'FAULT' if finding.blocks else 'ok':<7}{finding.name:<14}{finding.text}", "red" if finding.blocks else None)
    return finding
