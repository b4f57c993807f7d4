"""What the bare cipher costs, by OpenSSL's own measure."""

import re
import subprocess

from lab.processes import JobError

COMMAND = "openssl speed -mr -evp aes-128-gcm -bytes 16384 -seconds 1"


def cpu_seconds_per_byte() -> float:
    """For blocks as long as TLS's records. Raises JobError."""
    done = subprocess.run(COMMAND.split(), capture_output=True, text=True, check=False)
    if (match := re.search(r"^\+F:.*:([\d.]+)$", done.stdout, re.MULTILINE)) is None:
        raise JobError(f"{COMMAND} gave no rate: {done.stderr}")
    return 1 / float(match[1])
