"""The launchers' recipes, run as docs/clusters.md has them."""

import pytest
from machines import DEADLINE_SECONDS, NAMES, SERVERS, WORKERS, recipe, section
from processes import wait_for_success, wait_until

# The lab has no way out, so there is nobody to authenticate.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n/slurmd.pid
NodeName=node[0-2],cpu[0-2] CPUs=2
PartitionName=gpu Nodes=node[0-2] Default=YES
PartitionName=cpu Nodes=cpu[0-2]
"""


def test_torchrun(machines):
    places = {"on node0": WORKERS[:1], "on each spare machine": SERVERS, "on each worker": WORKERS}
    lines = recipe("torchrun")
    machines.train_with_torch('torch.distributed.init_process_group("bpsr")')
    wait_for_success(
        [machines.start(name, line) for line in lines for name in places[line.split("# ")[-1]]],
        DEADLINE_SECONDS,
    )
    machines.check_servers_summed(ranks=6)


@pytest.fixture
def host_files(machines):
    """Gives the command that uses them."""
    *writing, command = recipe("mpirun")
    machines.run("node0", "\n".join(writing))
    return command


def test_mpirun(machines, host_files):
    output = machines.run("node0", f"{host_files} 2>&1")
    assert "3 machines, 6 ranks, 3 servers" in output
    assert not (machines.home / ".config/bpsr").exists()
    machines.check_servers_summed(ranks=6)


def test_mpirun_gives_a_failed_trainers_status_and_ends_the_daemons(machines, host_files):
    # Once the servers are up, for mpirun can't be interrupted while it starts.
    (machines.home / "train").unlink()
    (machines.home / "train").write_text("#!/bin/sh\nuntil [ -e fail ]; do sleep 0.1; done; exit 7")
    (machines.home / "train").chmod(0o755)
    job = machines.start("node0", host_files)
    wait_until(lambda: ("cpu1", "bpsr-server") in machines.processes().values(), "the servers")
    (machines.home / "fail").touch()
    wait_until(lambda: job.process.poll() is not None and not machines.processes(), "all to end")
    job.finish(7)


def test_the_host_files_of_dist_launcher(machines):
    (machines.home / "workers.txt").write_bytes(b"\xef\xbb\xbfnode0\r\n\r\n node1:2222 \r\nnode2")
    (machines.home / "servers.txt").write_bytes(b"# spare\ncpu0\ncpu0\ncpu1:22\ncpu2")
    (command,) = recipe("BytePS's host files")
    assert "3 machines, 6 ranks, 3 servers" in machines.run("node0", f"{command} 2>&1")
    machines.check_servers_summed(ranks=6)
    assert "node1:2222" in (machines.folder / "logins").read_text().split()


def test_slurm(machines):
    (machines.folder / "slurm.conf").write_text(SLURM_CONF.format(folder=machines.folder))
    # It is never used, but the other version's would need systemd even to start.
    (machines.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    machines.start("node0", "slurmctld -D")
    for name in NAMES:
        machines.start(name, "slurmd -D")
    wait_until(lambda: machines.run("node0", "sinfo -ho %t; true").split() == ["idle"], "Slurm")

    machines.train_with_torch(section("Slurm").split("```")[1].removeprefix("python"))
    (command,) = recipe("Slurm")
    number = machines.run("node0", command).split()[-1]

    def ending():
        states = machines.run("node0", f"squeue -h -t all -j {number} -o %T").split()
        return not {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING"} & set(states) and states

    states = wait_until(ending, "the job", DEADLINE_SECONDS)
    output = (machines.home / f"slurm-{number}.out").read_text()
    assert states == ["COMPLETED"] * 2, output
    assert "3 machines, 6 ranks, 3 servers" in output
    machines.check_servers_summed(ranks=6)
