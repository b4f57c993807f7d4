"""Runs Open MPI on a lab, with one of its daemons on each host."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.lab import Lab
from lab.processes import JobError, Processes
from lab.scenario import Setup
from lab.work import Cluster

SOURCE = Path(__file__).with_name("mpi_rank.c")
# Another MPI may own the plain names.
COMPILER, LAUNCHER = "mpicc.openmpi", "mpirun.openmpi"
PARAMETERS = {
    "pml": "ob1",
    "btl": "self,vader,tcp",
    "btl_tcp_if_include": "eth0",
    "oob_tcp_if_include": "eth0",
    "coll_tuned_use_dynamic_rules": "1",
    "plm_rsh_no_tree_spawn": "1",
}


def _compile(folder: Path) -> Path:
    program = folder / "mpi-rank"
    command = [COMPILER, "-O3", "-march=native", "-D_GNU_SOURCE", "-o", str(program), str(SOURCE)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise JobError(f"{SOURCE.name} can't be compiled:\n{done.stderr}")
    return program


def _write_agent(folder: Path, lab: Lab) -> Path:
    """A stand-in for ssh. Open MPI tells machines apart by name, so each host gets its own."""
    lines = ["#!/bin/sh", "address=$1", "shift", "case $address in"]
    for host in range(lab.hosts):
        enter = shlex.join(lab.command(host, ["unshare", "--uts", "sh", "-c"]))
        lines.append(f'{lab.address(host)}) exec {enter} "hostname host{host}; $*" ;;')
    agent = folder / "agent"
    agent.write_text("\n".join([*lines, "esac", "exit 1", ""]))
    agent.chmod(0o755)
    return agent


def run(
    job: Processes,
    _setup: Setup,
    cluster: Cluster,
    flags: Sequence[str],
    parameters: Mapping[str, str],
) -> dict[str, Any]:
    """Returns rank 0's document. The parameters are Open MPI's own."""
    assert job.lab is not None
    crowded = cluster.ranks > len(os.sched_getaffinity(0))
    settings = {
        **PARAMETERS,
        "plm_rsh_agent": str(_write_agent(job.folder, job.lab)),
        "orte_tmpdir_base": str(job.folder),
        # It can't see that the hosts share their cores, and would spin while others have work.
        "mpi_yield_when_idle": str(int(crowded)),
        **parameters,
    }
    hosts = ",".join(
        f"{job.address(host)}:{cluster.ranks_each}" for host in range(cluster.machines)
    )
    command = [LAUNCHER, "--allow-run-as-root", "--leave-session-attached", "--host", hosts]
    # For the same reason it would bind the first rank of every host to the same core.
    command += ["--bind-to", "none" if crowded or cluster.machines > 1 else "hwthread"]
    for name, value in settings.items():
        command += ["--mca", name, value]
    command += ["-n", str(cluster.ranks), str(_compile(job.folder)), *flags]
    job.start("launcher", 0, command, {})
    return job.finish("launcher")


def run_bare_loop(
    job: Processes,
    setup: Setup,
    cluster: Cluster,
    flags: Sequence[str],
    parameters: Mapping[str, str],
) -> dict[str, Any]:
    """Two ranks of one machine, which use Open MPI only to start and to share memory."""
    return run(job, setup, cluster, [*flags, "--bare"], parameters)
