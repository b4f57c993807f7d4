"""The ways in which a worker finds its place and its job, and which of them wins."""

import shutil
import subprocess

import pytest

# How each launcher tells a process its rank, the size, its local rank and the local size.
LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "open-mpi": tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "pmi": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}


def launched(launcher, *place):
    return dict(zip(LAUNCHERS[launcher], place, strict=False))


def check_runs_as_started(job, machines=None):
    """The workers must get the ranks 0, 1, ... in the order in which they were added."""
    started = list(job.workers)
    job.assemble(machines)
    assert job.workers == started
    job.check_it_works()


def test_with_nothing_set_a_process_is_a_job_of_its_own(new_job):
    jobs = [new_job(), new_job()]
    for job in jobs:
        job.settings = {}
        job.add_worker()
        job.assemble()
    for job in jobs:
        assert job.workers[0].tcp_sockets() == []
        job.check_it_works()


@pytest.mark.parametrize("external", [False, True], ids=["embedded", "bpsr-sched"])
def test_the_callers_config_needs_no_environment(job, external):
    port = job.reserve_port()
    settings, job.settings = job.settings, {}
    if external:
        job.add_scheduler(
            **settings, DMLC_PS_ROOT_URI="127.0.0.1", DMLC_PS_ROOT_PORT=port, BPSR_TOKEN="secret"
        )
    config = {"size": 3, "address": f"127.0.0.1:{port}", "token": "secret"}
    config |= {"external_scheduler": external, "settings": settings | {"BPSR_CORES": 2}}
    for rank in range(3):
        job.add_worker(config=config | {"rank": rank})
    check_runs_as_started(job, [0, 0, 0])
    assert job.facts("reactors") == [2, 2, 2]


def test_the_caller_can_have_the_environment_ignored(job):
    config = {"size": 2, "address": f"127.0.0.1:{job.reserve_port()}", "settings": job.settings}
    for rank in range(2):
        hostile = {"BPSR_IO": "nonsense", "BPSR_TOKEN": f"token-{rank}", "DMLC_WORKER_ID": rank}
        job.add_worker(config=config | {"rank": rank, "ignore_environment": True}, **hostile)
    check_runs_as_started(job, [0, 0])


def test_the_callers_address_and_settings_beat_the_environment(job):
    job.use_scheduler(machines=None, servers=None)
    config = {"size": 2, "address": f"127.0.0.1:{job.reserve_port()}"}
    for rank in range(2):
        job.add_worker(config=config | {"rank": rank, "settings": {"BPSR_CORES": 2}}, BPSR_CORES=3)
    check_runs_as_started(job, [0, 0])
    assert job.facts("reactors") == [2, 2]


@pytest.mark.parametrize("machines", [[0, 0, 1], [0, 1, 1], [0, 0, 1, 1]], ids=str)
def test_bytepss_variables_number_the_ranks_machine_by_machine(job, machines):
    job.use_scheduler(machines=2, servers=1)
    job.add_scheduler()
    job.add_server()
    for rank, machine in reversed(list(enumerate(machines))):
        job.add_worker(
            DMLC_ROLE="worker",
            DMLC_WORKER_ID=machine,
            BYTEPS_LOCAL_RANK=machines[:rank].count(machine),
            BYTEPS_LOCAL_SIZE=machines.count(machine),
        )
    job.workers.reverse()
    check_runs_as_started(job, machines)


def test_a_worker_id_alone_is_the_rank(job):
    job.use_scheduler(machines=3, servers=0)
    job.add_scheduler()
    for machine in (2, 1, 0):
        job.add_worker(DMLC_WORKER_ID=machine)
    job.workers.reverse()
    check_runs_as_started(job)


def test_worker_ids_can_meet_at_rank_0_with_no_daemon(job):
    job.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port()}
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine, DMLC_NUM_WORKER=2)
    check_runs_as_started(job)


def test_the_scheduler_gives_out_the_ids_that_nobody_claims(job):
    job.use_scheduler(machines=3, servers=1)
    job.add_scheduler()
    job.add_server()
    job.add_worker()
    job.add_worker()
    claimant = job.add_worker(DMLC_WORKER_ID=1)
    job.assemble()
    assert claimant.facts["rank"] == 1
    job.check_it_works()


def test_workers_need_no_ids_at_all(job):
    job.use_scheduler(machines=2, servers=1)
    job.add_scheduler()
    job.add_server()
    job.add_worker()
    job.add_worker()
    job.assemble()
    job.check_it_works()


def test_daemons_learn_the_number_of_machines_from_the_workers(job):
    job.use_scheduler(machines=None, servers=1)
    job.add_scheduler()
    job.add_server()
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine, DMLC_NUM_WORKER=2)
    check_runs_as_started(job)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_ranks_meet_at_rank_0(job, launcher):
    port = job.reserve_port()
    job.settings["BPSR_PORT"] = port
    if launcher == "slurm":
        job.settings |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2,7],other", "SLURM_STEP_NUM_NODES": 4}
    else:
        job.settings["MASTER_ADDR"] = "127.0.0.1"
    for rank in range(3):
        job.add_worker(**launched(launcher, rank, 3))
    started = list(job.workers)
    job.assemble([0, 0, 0])
    assert job.workers == started
    assert ("127.0.0.1", port) in job.workers[0].listening()
    job.check_it_works()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_ranks_prefer_a_named_scheduler_to_rank_0(job, launcher):
    job.use_scheduler(machines=None, servers=1)
    job.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port()}
    job.add_scheduler()
    job.add_server()
    for rank in range(2):
        job.add_worker(**launched(launcher, rank, 2))
    check_runs_as_started(job, [0, 0])
    assert job.total("server-0", "summed_bytes") > 0


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "bpslaunch"])
def test_ranks_on_one_machine_use_no_network_port(job, launcher):
    job.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port()}
    for rank in range(3):
        if launcher == "bpslaunch":
            job.add_worker(BYTEPS_LOCAL_RANK=rank, BYTEPS_LOCAL_SIZE=3)
        else:
            job.add_worker(**launched(launcher, rank, 3, rank, 3), SLURM_STEP_NUM_NODES=1)
    job.assemble([0, 0, 0])
    assert [worker.tcp_sockets() for worker in job.workers] == [[], [], []]
    job.check_it_works()


def test_two_jobs_on_one_machine_are_told_apart_by_torchs_port(new_job):
    jobs = [new_job(), new_job()]
    for rank in range(2):
        for number, job in enumerate(jobs):
            job.settings["BPSR_JOB_ID"] = jobs[0].settings["BPSR_JOB_ID"]
            job.add_worker(**launched("torchrun", rank, 2, rank, 2), MASTER_PORT=29500 + number)
    for job in jobs:
        job.assemble([0, 0])
    for job in jobs:
        job.check_it_works()


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_machine_trains_alone_though_a_dead_scheduler_is_named(job, ranks):
    job.use_scheduler(machines=1, servers=1)
    for rank in range(ranks):
        job.add_worker(DMLC_WORKER_ID=0, BYTEPS_LOCAL_RANK=rank, BYTEPS_LOCAL_SIZE=ranks)
    check_runs_as_started(job, [0] * ranks)
    assert set(job.facts("servers")) == {0}


def test_one_machine_can_be_forced_to_use_the_servers(job):
    job.use_scheduler(machines=1, servers=1)
    job.add_scheduler()
    job.add_server()
    job.add_worker(DMLC_WORKER_ID=0, BYTEPS_FORCE_DISTRIBUTED=1)
    check_runs_as_started(job)
    assert job.total("server-0", "summed_bytes") > 0


@pytest.mark.parametrize("named", [True, False], ids=["scheduler-named", "none-named"])
def test_a_lone_forced_worker_says_that_it_needs_both_daemons_and_how_to_start_them(job, named):
    if named:
        job.use_scheduler(machines=1, servers=1)
        job.settings["BPSR_JOIN_TIMEOUT"] = 0.3
    worker = job.add_worker(DMLC_WORKER_ID=0, DMLC_NUM_WORKER=1, BYTEPS_FORCE_DISTRIBUTED=1)
    advice = "needs both a scheduler and a server.*ROLE=scheduler bpslaunch.*ROLE=server bpslaunch"
    if named:
        worker.joined().check_failed("TIMEOUT", advice)
    else:
        worker.wait_to_say(advice)
        check_runs_as_started(job)


SOURCES = ["caller", "byteps", "torchrun", "worker-id", "open-mpi", "pmi", "slurm"]


@pytest.mark.parametrize("winner", SOURCES[:-1])
def test_each_source_of_ranks_beats_all_later_ones(job, winner):
    job.use_scheduler(machines=None, servers=0)
    job.add_scheduler()
    present = SOURCES[SOURCES.index(winner) :]
    for rank in range(2):
        claims = dict.fromkeys(present, 1 - rank) | {winner: rank}
        variables = {}
        for launcher in claims.keys() & LAUNCHERS.keys():
            variables |= launched(launcher, claims[launcher], 2)
        if "worker-id" in claims:
            machine = claims.get("byteps", claims["worker-id"])
            variables |= {"DMLC_WORKER_ID": machine, "DMLC_NUM_WORKER": 2}
        if "byteps" in claims:
            variables |= {"BYTEPS_LOCAL_RANK": 0, "BYTEPS_LOCAL_SIZE": 1}
        config = {"rank": rank, "size": 2} if winner == "caller" else None
        job.add_worker(config=config, **variables)
    check_runs_as_started(job, [0, 1] if "worker-id" in present else [0, 0])


def through(**variables):
    """A prefix that stands for a launcher: a process that gives its child the variables."""
    assignments = " ".join(f"{name}={value}" for name, value in variables.items())
    return ["sh", "-c", f'{assignments} "$@"; exit $?', "sh"]


def test_of_two_launchers_that_disagree_the_inner_one_counts_if_that_is_certain(new_job):
    alone = launched("torchrun", 0, 1, 0, 1)
    job = new_job()
    for rank in range(2):
        job.add_worker(through(**launched("open-mpi", rank, 2, rank, 2)), **alone)
    check_runs_as_started(job, [0, 0])

    stale, job = launched("torchrun", 0, 2, 0, 2), new_job()
    for rank in range(2):
        job.add_worker(through(**launched("open-mpi", rank, 2, rank, 2)), **stale)
    check_runs_as_started(job, [0, 0])

    sweep, step = new_job(), launched("slurm", 1, 4, 1)
    sweep.add_worker(through(**alone, TORCHELASTIC_RUN_ID="own"), **step)
    check_runs_as_started(sweep)

    for unsure in (job.add_worker(through(**alone), **step), job.add_worker(**alone, **step)):
        unsure.joined().check_failed("CONFIG", "WORLD_SIZE is 1 but SLURM_STEP_NUM_TASKS is 4")
        assert unsure.exit_status() == 0


def test_bpsr_run_makes_its_own_job_inside_any_launcher(job):
    outer = launched("slurm", 1, 4, 1) | launched("open-mpi", 2, 3, 0, 1)
    job.add_worker([job.build / "bpsr-run", "--no-prefix", "-n", "1"], **outer)
    assert job.workers[0].joined().facts["size"] == 1
    job.shut_down()


def test_values_are_read_and_shown_alike_in_any_locale(job, new_job):
    """Turkish has a decimal comma, and its capital of i is not I."""
    if shutil.which("localedef") is None:
        pytest.skip("needs localedef")
    command = ["localedef", "-i", "tr_TR", "-f", "ISO-8859-9", job.folder / "tr_TR"]
    if subprocess.run(command, capture_output=True).returncode != 0:
        pytest.skip("needs the sources of the locales")
    turkish = {"LOCPATH": job.folder, "LC_ALL": "tr_TR"}
    job.settings |= turkish | {"BPSR_IO": "LIBEVENT"}
    job.add_worker(BYTEPS_LOG_LEVEL="INFO", BYTEPS_PARTITION_BYTES="0.5MIB")
    job.add_worker(BPSR_PEER_TIMEOUT="0,5")
    job.workers.pop().joined().check_failed("CONFIG", r'"0,5", but it must be 0\.1 to')
    check_runs_as_started(job)
    pair = new_job()
    pair.start(2, **turkish)
    calls = pair.make.push_pull(10, "float32")
    calls = [call.but(name="w", momentum=0.5 / (1 + rank)) for rank, call in enumerate(calls)]
    for (reply,) in pair.run([[call] for call in calls]):
        reply.check_failed("MISMATCH", r"momentum 0\.5\b", r"momentum 0\.25\b")
    pair.finish()


def test_a_variable_that_only_one_program_reads_stops_no_other(job):
    job.settings |= {"TOTAL_DURATION": "2h", "DMLC_ROLE": "joint", "BYTEPS_NUMA_ON": "maybe"}
    job.use_scheduler(machines=2, servers=1)
    workers_own = {"WORLD_SIZE": "large", "BPSR_STALENESS": "-", "MASTER_PORT": "tcp://a:1"}
    job.add_scheduler(**workers_own, BPSR_SHM="maybe")
    job.add_server(**workers_own, BPSR_MIN_SIZE="few")
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine, BPSR_PERSIST="-", BYTEPS_SERVER_ENGINE_THREAD=0)
    check_runs_as_started(job)


def test_a_slurm_batch_script_is_not_a_step(job):
    job.add_worker(SLURM_PROCID=0, SLURM_NTASKS=4, SLURM_JOB_ID=77)
    check_runs_as_started(job)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"RANK": 0, "WORLD_SIZE": 2}, "MASTER_ADDR.*DMLC_PS_ROOT_URI"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK is 2 and WORLD_SIZE is 2"),
        ({"RANK": 0}, "WORLD_SIZE"),
        ({"DMLC_WORKER_ID": 2, "DMLC_NUM_WORKER": 2}, "DMLC_WORKER_ID is 2.*DMLC_NUM_WORKER is 2"),
        ({"BYTEPS_LOCAL_SIZE": 2}, "BYTEPS_LOCAL_RANK is not set"),
        ({"BPSR_IO": "epoll"}, "BPSR_IO.*epoll.*libevent"),
    ],
    ids=["no-address", "rank-too-large", "no-size", "id-too-large", "no-local-rank", "bad-value"],
)
def test_settings_that_describe_no_job_are_explained(job, variables, cause):
    worker = job.add_worker(**variables)
    worker.joined().check_failed("CONFIG", cause)
    assert worker.exit_status() == 0


def loopback_or_skip(job, host):
    try:
        return job.reserve_port(host if ":" in host else "127.0.0.1")
    except OSError as error:
        pytest.skip(f"this machine has no {host}: {error}")


@pytest.mark.parametrize("embedded", [False, True], ids=["bpsr-sched", "embedded"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_a_job_on_loopback_listens_on_loopback_only(job, io, host, embedded):
    job.settings["BPSR_IO"] = io
    port = loopback_or_skip(job, host)
    if embedded:
        job.settings |= {"MASTER_ADDR": host, "BPSR_PORT": port, "DMLC_NUM_WORKER": 2}
    else:
        job.use_scheduler(2, 1, host, port)
        job.add_scheduler()
        job.add_server()
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine)
    job.assemble()
    allowed = {"127.0.0.1", "::1"} if host == "localhost" else {host}
    for node in job.nodes:
        hosts = {address for address, _ in node.listening()}
        assert hosts
        assert hosts <= allowed
    job.check_it_works()


def test_workers_told_not_to_sum_never_listen(job):
    job.start(3, servers=1, BPSR_EMBED_SERVER=0)
    assert [worker.listening() for worker in job.workers] == [[], [], []]
    assert set(job.facts("embedded_servers")) == {0}
    job.check_it_works()
    assert job.total("rank-*", "summed_bytes") == 0


def test_one_worker_may_leave_the_summing_to_the_others(job):
    job.use_scheduler(machines=3, servers=0)
    job.add_scheduler()
    for machine in range(3):
        job.add_worker(DMLC_WORKER_ID=machine, BPSR_EMBED_SERVER=0 if machine == 1 else None)
    check_runs_as_started(job)
    assert [job.total(f"rank-{r}", "summed_bytes") > 0 for r in range(3)] == [True, False, True]


def test_only_rank_0_logs_and_only_one_line(job, io):
    job.start([0, 0, 1], servers=1, BPSR_IO=io)
    job.check_it_works()
    (line,) = job.workers[0].said().splitlines()
    assert all(fact in line for fact in ("2 machines", "3 ranks", "1 server", io))
    assert f'job "{job.settings["BPSR_JOB_ID"]}", with rank and size from RANK and WORLD' in line
    assert [node.said() for node in job.workers[1:] + job.servers] == ["", "", ""]
