"""The scenario that kills an elastic job's workers while it trains."""

import statistics
from typing import Any

from lab.peers.gloo import torch_variables
from lab.processes import Processes
from lab.scenario import Figure, Outcome, Scenario, Setup, show_seconds


def _train(setup: Setup, kills: int) -> dict[str, Any]:
    command = [setup.python, "-m", "lab.ranks.elastic", str(setup.build), f"--kills={kills}"]
    with Processes(None, setup.timeout_seconds) as job:
        job.start("worker", 0, command, {**setup.settings, **torch_variables()})
        return job.finish()


def kills(setup: Setup) -> Outcome:
    harmed, calm = _train(setup, setup.iterations), _train(setup, 0)
    figures = [Figure("kills", len(harmed["kills"]), ">=", setup.iterations, "")]
    if seconds := [kill["seconds"] for kill in harmed["kills"]]:
        detail = f"median {show_seconds(statistics.median(seconds))}"
        figures.append(Figure("longest pause", max(seconds), "<=", 2, "s", detail))
    commits = f"of {harmed['commits']}, in {harmed['generations']} generations"
    loss = calm["score"] - harmed["score"]
    accuracies = f"{harmed['score']:.2f}%, and {calm['score']:.2f}% undisturbed"
    figures += [
        Figure("commits that differ by rank", harmed["unequal_commits"], "<=", 0, "", commits),
        Figure("difference in accuracy", abs(loss), "<=", 1, "pt", accuracies),
    ]
    return Outcome(figures, {"undisturbed": calm, "disturbed": harmed})


ELASTIC_SCENARIOS = {
    "kills": Scenario(
        "elastic training on 4+2 on loopback, through -n random kills and rejoins",
        kills,
        None,
        iterations=20,
        packages=("dataset-fashion-mnist",),
    ),
}
