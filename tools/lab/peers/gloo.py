"""Runs PyTorch's Gloo on a lab. Only the ranks import PyTorch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.processes import Processes, free_port
from lab.scenario import Setup
from lab.work import Cluster

TOOLS = Path(__file__).resolve().parents[2]


def torch_variables(devices: int = 1) -> dict[str, str]:
    """What the modules of lab.ranks need. Each device is a connection to every other rank."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TOOLS)])),
        "OMP_NUM_THREADS": "1",
        # Gloo would publish the address of the host name, which all the lab's hosts share.
        "GLOO_SOCKET_IFNAME": ",".join(["eth0"] * devices),
    }


def run(
    job: Processes,
    setup: Setup,
    cluster: Cluster,
    flags: Sequence[str],
    parameters: Mapping[str, str],
) -> dict[str, Any]:
    """Returns rank 0's document. The parameters are devices and pieces."""
    assert job.lab is not None
    command = [setup.python, "-m", "lab.ranks.gloo", *flags]
    command += [f"--pieces={parameters['pieces']}", f"--meet={job.address(0)}:{free_port()}"]
    command += [job.lab.namespace(rank // cluster.ranks_each) for rank in range(cluster.ranks)]
    job.start("launcher", 0, command, torch_variables(int(parameters["devices"])))
    return job.finish("launcher")
