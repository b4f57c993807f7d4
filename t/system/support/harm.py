"""Jobs of trainer.c, and what must hold of them whatever harm is done."""

import re

# Each rank's machine, and the number of servers; None for a job without daemons.
SHAPES = {
    "servers-alone": ([0, 1], 2),
    "servers-and-workers": ([0, 1, 2], 1),
    "shared-machines": ([0, 0, 1, 1], 1),
    "uneven-machines": ([0, 1, 1, 2], 0),
    "no-daemon": ([0, 0, 1], None),
    "one-machine": ([0, 0, 0], None),
}


def launch(job, shape, prefixes=None):
    """Starts the scheduler, the servers and the ranks. prefixes has commands by that position."""
    machines, servers = SHAPES[shape]

    def prefix():
        return (prefixes or {}).get(len(job.nodes), ())

    if servers is not None:
        job.use_scheduler(len(set(machines)), servers)
        job.add_scheduler(prefix())
        for _ in range(servers):
            job.add_server(prefix())
    elif len(set(machines)) > 1:
        job.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port()}
    else:
        job.settings["LOCAL_WORLD_SIZE"] = len(machines)
    for rank, machine in enumerate(machines):
        job.add_trainer(prefix(), RANK=rank, WORLD_SIZE=len(machines), DMLC_WORKER_ID=machine)


def wait_until_running(job):
    for node in job.nodes:
        if "trainer" in node.name:
            node.wait_to_say("trainer: ")
            assert "trainer: running" in node.said()


def last_word(node):
    """Waits for its end, which must be orderly. Returns why it failed, or None."""
    status = node.exit_status()
    assert status in (0, 1), f"{node.name} exited with {status}: {node.said()}"
    if status == 0:
        return None
    found = re.search(r"(?:fatal|trainer: BPSR_ERR_\w+): (.+)", node.said())
    assert found, f"{node.name} failed without a word"
    return re.sub(r"^this process was stopped for .*?\): ", "", found[1])
