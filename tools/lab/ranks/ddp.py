"""A rank of the ddp scenarios: trains the same ResNet-18 on bpsr and on Gloo, in turn."""

from functools import partial

import bpsr.torch  # noqa: F401
import torch
import torch.distributed as dist
from torchvision.models import resnet18  # type: ignore[import-untyped]

from lab.ranks import steps

BATCH = 2
CLASSES = 1000
# Over two samples the default epsilon magnifies rounding so much that two correct runs part within
# three steps. This one costs the same work and traffic.
NORMALIZATION = partial(torch.nn.BatchNorm2d, eps=1.0)


def prepare(group: dist.ProcessGroup | None) -> steps.Training:
    torch.manual_seed(dist.get_rank())
    batch = torch.randn(BATCH, 3, 32, 32), torch.randint(CLASSES, (BATCH,))
    model = torch.nn.parallel.DistributedDataParallel(
        resnet18(num_classes=CLASSES, norm_layer=NORMALIZATION), process_group=group
    )
    return steps.Training(model, torch.optim.SGD(model.parameters(), lr=0.01), batch)


def main() -> None:
    arguments = steps.parse_arguments()
    torch.set_num_threads(1)
    dist.init_process_group("bpsr")
    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup)
    ours, theirs = steps.train_in_turn([prepare(None), prepare(gloo)], arguments)
    dist.barrier(gloo)
    dist.barrier()
    steps.report({"bpsr": ours, "Gloo": theirs})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
