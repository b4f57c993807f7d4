"""A job of bpsr's real programs, on a lab or on loopback."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lab.lab import Lab
from lab.processes import Node, Processes, free_port

PROGRAMS = {"scheduler": "bpsr-sched", "server": "bpsr-server", "worker": "bpsr-bench"}


@dataclass(frozen=True)
class Plan:
    """What to run. Each worker is a machine, whose ranks run bpsr-bench with flags."""

    build: Path
    workers: int
    servers: int
    flags: Sequence[str]
    settings: Mapping[str, str]
    timeout_seconds: float
    ranks_each: int = 1
    script: Sequence[str] = ()
    """A command to run in place of bpsr-bench, with the variables that torchrun would give it."""
    port: int = field(default_factory=free_port)
    is_apart: bool = False
    """Whether each process has a host name of its own, so that even loopback is encrypted."""
    has_daemons: bool = True
    """False for a script that doesn't use bpsr."""


def _rank_variables(plan: Plan, rank: int, address: str, port: int) -> dict[str, str]:
    machine, local_rank = divmod(rank, plan.ranks_each)
    if not plan.script:
        return {
            "DMLC_WORKER_ID": str(machine),
            "BYTEPS_LOCAL_RANK": str(local_rank),
            "BYTEPS_LOCAL_SIZE": str(plan.ranks_each),
        }
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(plan.workers * plan.ranks_each),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(plan.ranks_each),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port + 1),
    }


def _shared_variables(job: Processes, plan: Plan) -> dict[str, str]:
    return {
        "DMLC_PS_ROOT_PORT": str(plan.port),
        "DMLC_NUM_WORKER": str(plan.workers),
        "DMLC_NUM_SERVER": str(plan.servers),
        **({"DMLC_PS_ROOT_URI": job.address(0)} if plan.workers > 1 else {}),
        **plan.settings,
    }


def _prefix(job: Processes, plan: Plan) -> list[str]:
    script = f'echo node{len(job.nodes)} >/proc/sys/kernel/hostname && exec "$@"'
    return ["unshare", "--uts", "sh", "-c", script, "sh"] if plan.is_apart else []


def add_daemon(job: Processes, plan: Plan, role: str, host: int) -> Node:
    """Also for a job that is running."""
    variables = {**_shared_variables(job, plan), "DMLC_ROLE": role}
    return job.start(role, host, [*_prefix(job, plan), str(plan.build / PROGRAMS[role])], variables)


def add_ranks(job: Processes, plan: Plan, first_host: int = 0) -> list[Node]:
    """Each machine takes a host, from that one on."""
    shared, port = _shared_variables(job, plan), plan.port
    command = [*(plan.script or [str(plan.build / PROGRAMS["worker"]), "--json"]), *plan.flags]
    ranks = []
    for rank in range(plan.workers * plan.ranks_each):
        own = {"DMLC_ROLE": "worker", **_rank_variables(plan, rank, job.address(first_host), port)}
        host = first_host + rank // plan.ranks_each
        ranks.append(job.start("worker", host, [*_prefix(job, plan), *command], {**shared, **own}))
    return ranks


@contextmanager
def run_job(plan: Plan, lab: Lab | None = None) -> Iterator[Processes]:
    """Starts the processes, with the roles of PROGRAMS, and always ends them.

    On a lab the workers take the first hosts and the servers the next; the scheduler shares worker
    0's. Without one, all run on loopback. A lone machine hosts its own scheduler.
    """
    with Processes(lab, plan.timeout_seconds) as job:
        if plan.workers > 1 and plan.has_daemons:
            add_daemon(job, plan, "scheduler", 0)
            for server in range(plan.servers):
                add_daemon(job, plan, "server", plan.workers + server)
        add_ranks(job, plan)
        yield job
