"""The systemd units and the Kubernetes manifests: checked by their own tools' rules, and their
commands run on the lab with the variables that they give. Neither manager itself runs."""

import re
import secrets
import shlex
import shutil
import subprocess
import uuid

import pytest
import yaml
from kubernetes_validate import ValidationError, validate
from machines import DEADLINE_SECONDS, EXAMPLES, SERVERS, WORKERS, recipe
from processes import wait_for_success

UNITS = sorted(EXAMPLES.glob("systemd/*.service"))


def manifests():
    files = sorted(EXAMPLES.glob("kubernetes/*.yaml"))
    objects = [each for path in files for each in yaml.safe_load_all(path.read_text())]
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def with_variables(variables, words):
    return shlex.join(["exec", "env", *(f"{k}={v}" for k, v in variables.items()), *words])


def team_token(machines, variables):
    command = with_variables(variables, ["bpsr-sched", "--team-token", "vision"])
    return machines.run("node0", command).strip()


def stop(sched, *servers):
    """As either manager would. They have outlived the job, and the servers end in good order."""
    assert [each.process.poll() for each in (sched, *servers)] == [None] * (1 + len(SERVERS))
    for server in servers:
        server.process.terminate()
    wait_for_success(servers)
    sched.process.terminate()
    sched.finish(status=None)


def test_systemd_accepts_the_units(build, tmp_path):
    """In a root of their own, where the programs are installed."""
    shutil.copytree("/lib/systemd/system", tmp_path / "usr/lib/systemd/system", symlinks=True)
    for folder in ("etc/systemd/system", "usr/local/bin"):
        (tmp_path / folder).mkdir(parents=True)
    for unit in UNITS:
        shutil.copy(unit, tmp_path / "etc/systemd/system")
        shutil.copy(build / unit.stem, tmp_path / "usr/local/bin")
    names = [unit.name for unit in UNITS]
    assert names == ["bpsr-sched.service", "bpsr-server.service"]
    command = ["systemd-analyze", "verify", "--man=no", f"--root={tmp_path}", *names]
    done = subprocess.run(command, capture_output=True, text=True)
    # An unknown key is only a warning.
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_the_units_commands_serve_two_jobs_at_once(machines):
    lines = (EXAMPLES / "systemd/bpsr.env").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
    machines.run("node0", *recipe("The token"))
    credentials = machines.folder / "credentials"
    shutil.copytree(machines.home / ".config/bpsr", credentials)

    def start(machine, unit):
        line = re.search("^ExecStart=(.*)", unit.read_text(), re.MULTILINE)[1]
        words = line.replace("${CREDENTIALS_DIRECTORY}", str(credentials)).split()
        return machines.start(machine, with_variables(variables | {"HOME": "/proc"}, words))

    daemons = [start("node0", UNITS[0]), *(start(name, UNITS[1]) for name in SERVERS)]
    job = {"DMLC_PS_ROOT_URI": "node0", "DMLC_NUM_WORKER": 3}
    job["DMLC_NUM_SERVER"] = len(SERVERS)
    token = team_token(machines, {"BPSR_TOKEN_FILE": credentials / "token"})
    jobs = [job | {"BPSR_JOB_ID": "first"}, job | {"BPSR_JOB_ID": "second", "BPSR_TOKEN": token}]
    wait_for_success(
        [machines.start(n, with_variables(each, ["./train"])) for each in jobs for n in WORKERS]
    )
    stop(*daemons)
    machines.check_servers_summed(ranks=2 * len(WORKERS))


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_manifests_fit_the_schema(version):
    objects = manifests()
    assert {kind for kind, _ in objects} == {"Service", "Deployment", "Job"}
    for each in objects.values():
        assert validate(each, version, strict=True) == version
    objects["Job", "train"]["spec"]["completionModes"] = "Indexed"
    with pytest.raises(ValidationError):
        validate(objects["Job", "train"], version, strict=True)


def test_the_manifests_commands_run_a_job(machines):
    objects, secret = manifests(), {("bpsr", "token"): secrets.token_hex()}
    secret["bpsr-team", "token"] = team_token(machines, {"BPSR_TOKEN": secret["bpsr", "token"]})
    fields = {"metadata.labels['batch.kubernetes.io/controller-uid']": str(uuid.uuid4())}
    sched, server = (objects["Deployment", name]["spec"] for name in ("bpsr-sched", "bpsr-server"))
    job = objects["Job", "train"]["spec"]
    assert job["completionMode"] == "Indexed"
    assert (job["completions"], job["parallelism"], server["replicas"]) == (3, 3, 3)

    # The names that the Services would give.
    subdomain = job["template"]["spec"]["subdomain"]
    for name, pods in (("bpsr-sched", sched), (subdomain, job)):
        selector = objects["Service", name]["spec"]["selector"]
        assert selector == pods["template"]["metadata"]["labels"]
    machines.add_name("bpsr-sched", "node1")
    for index, name in enumerate(WORKERS):
        machines.add_name(f"train-{index}.{subdomain}", name)

    def value_of(variable):
        if "value" in variable:
            return variable["value"]
        if source := variable["valueFrom"].get("secretKeyRef"):
            return secret[source["name"], source["key"]]
        return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def start(machine, pods, **variables):
        (container,) = pods["template"]["spec"]["containers"]
        for each in container["env"]:
            variables[each["name"]] = value_of(each)
        line = shlex.join(container["command"])
        words = shlex.split(re.sub(r"\$\((\w+)\)", lambda found: str(variables[found[1]]), line))
        return machines.start(machine, with_variables(variables, words))

    daemons = [start("node1", sched), *(start(name, server) for name in SERVERS)]
    patient = {"DMLC_NUM_SERVER": len(SERVERS)}  # Here the servers are still starting.
    wait_for_success(
        [start(name, job, JOB_COMPLETION_INDEX=i, **patient) for i, name in enumerate(WORKERS)],
        DEADLINE_SECONDS,
    )
    stop(*daemons)
    machines.check_servers_summed(ranks=6)
