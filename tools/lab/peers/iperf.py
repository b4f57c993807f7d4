"""What it costs iperf3 merely to move bytes over an unshaped link."""

from functools import cache
from pathlib import Path

from lab.lab import Lab
from lab.processes import Node, Processes

BLOCKS = ("128K", "1M")
PORT = 5201
CLIENT, SERVER = 0, 1


def _listens(server: Node) -> bool:
    sockets = Path(f"/proc/{server.process.pid}/net/tcp").read_text()
    return f":{PORT:04X} 00000000:0000 0A" in sockets


def _serve(lab: Lab, flags: list[str], timeout_seconds: float) -> tuple[float, int]:
    """The server's processor time, and the bytes that it moved."""
    address, common = lab.address(SERVER), ["iperf3", f"--port={PORT}", "--interval=0"]
    with Processes(lab, timeout_seconds) as job:
        server = job.start("server", SERVER, [*common, "-s", "--one-off", "--bind", address], {})
        job.wait_until(lambda: _listens(server))
        job.start("client", CLIENT, [*common, "--json", "-c", address, *flags], {})
        totals = job.finish("client")["end"]
    return server.total_cpu_seconds, totals["sum_received"]["bytes"]


@cache
def least_cpu_seconds_per_byte(bytes_each_way: int, timeout_seconds: float) -> tuple[float, str]:
    """A server that receives as much as it sends, at its best settings, and what those are."""
    costs = []
    for block in BLOCKS:
        flags = [f"--bytes={bytes_each_way}", f"--length={block}", "--congestion=reno"]
        with Lab(2, rate=None) as lab:
            # One way and then the other: with --bidir, one of them takes most of the bytes.
            runs = [_serve(lab, flags + way, timeout_seconds) for way in ([], ["--reverse"])]
        seconds, moved = map(sum, zip(*runs, strict=True))
        costs.append((seconds / moved, f"reno, blocks of {block}"))
    return min(costs)
