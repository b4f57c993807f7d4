"""A rank that checks an installed wheel. It needs NumPy only."""

import hashlib
import ssl
from pathlib import Path

import bpsr
import numpy as np
from bpsr._native import call

for feature in (b"cuda", b"nccl", b"rdma"):
    assert call["built_with"](feature) == 1, feature

bpsr.init()
parts = [np.random.default_rng(rank).integers(-999, 999, 1_000_003) for rank in range(bpsr.size())]
total = bpsr.push_pull(parts[bpsr.rank()].astype(np.float32), average=False)
assert bpsr.size() > 1 and np.array_equal(total, np.sum(parts, axis=0))

mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
for name in ("liburing", "libevent_core", "libxxhash", "libjansson"):
    (path,) = (path for path in mapped if name in path)
    assert "/bpsr.libs/" in path, f"{path} is not the wheel's"
for name in ("libssl", "libcrypto"):
    assert any(f"/bpsr.libs/{name}" in path for path in mapped), f"the wheel's {name} isn't used"
assert ssl.create_default_context().get_ciphers() and hashlib.pbkdf2_hmac("sha256", b"a", b"b", 1)
print(f"rank {bpsr.rank()} has the right sum")
bpsr.shutdown()
