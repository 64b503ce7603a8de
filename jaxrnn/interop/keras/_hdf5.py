"""Reads an HDF5 file in a subprocess, since the library can hang or crash on a damaged file.

Run as a script, it reads the file from standard input, so that HDF5 has no path to other files. It
writes an `.npz` of the arrays, with their paths and all text attributes as JSON.
"""

import faulthandler
import io
import json
import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SECONDS, _BYTES_PER_SECOND, _MAX_EXPANSION = 3, 10**7, 10
_HAS_STARTED = b"\0started\0"  # its output begins so once its imports have succeeded
_DEFLATE_SHUFFLE_CHECKSUM = {1, 2, 3}  # any other filter would load a plugin


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]
    attributes: dict[str, dict[str, Any]]  # by path, which is "" for the root


def read(content: bytes) -> Contents:
    # The program may have added to its path, or changed it since it imported these two.
    modules = [sys.modules[name] for name in ("h5py", "numpy")]
    folders = [*map(str, sys.path), *(os.path.dirname(module.__path__[0]) for module in modules)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__]
    result = subprocess.run(command, input=content, capture_output=True, check=False, env=env)
    _, has_started, output = result.stdout.partition(_HAS_STARTED)
    if not has_started:
        cause = result.stderr.decode(errors="replace")
        raise ImportError(f"{sys.executable} cannot import h5py to read the file: {cause}")
    if result.returncode == 2:
        raise ValueError(output.decode())
    if result.returncode:
        raise ValueError("it is damaged: HDF5 hangs or crashes on it")
    stored = np.load(io.BytesIO(output))
    paths, attributes = json.loads(stored["index"].tobytes())
    return Contents({path: stored[f"arr_{i}"] for i, path in enumerate(paths)}, attributes)


def _stop_after(seconds: float) -> None:
    """Ends the process even if HDF5 is stuck. A busy machine does not use up processor time."""
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    else:  # Windows has only a limit on the elapsed time
        faulthandler.dump_traceback_later(20 * seconds, exit=True)


def _contents(content: bytes, h5py: Any) -> Contents:
    found, room = Contents({}, {}), _MAX_EXPANSION * len(content)
    _stop_after(seconds := _SECONDS + len(content) / _BYTES_PER_SECOND)

    def text(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [text(item) for item in value.flat]
        return value.decode() if isinstance(value, bytes) else str(value)

    def visit(path: str, member: Any) -> None:
        nonlocal room
        _stop_after(seconds)
        if path.startswith("optimizer"):
            return
        found.attributes[path] = {name: text(value) for name, value in member.attrs.items()}
        if isinstance(member, h5py.Dataset):
            layout, room = member.id.get_create_plist(), room - member.nbytes
            filters = {layout.get_filter(i)[0] for i in range(layout.get_nfilters())}
            if (
                member.external
                or member.is_virtual
                or room < 0
                or filters - _DEFLATE_SHUFFLE_CHECKSUM
            ):
                raise PermissionError(f"the weights {path} are not stored in the file itself")
            if not member.dtype.hasobject:
                found.arrays[path] = np.asarray(member)

    with h5py.File(io.BytesIO(content), "r") as file:
        visit("", file)
        file.visititems(visit)  # does not follow external links
    return found


if __name__ == "__main__":
    import h5py

    os.write(sys.stdout.fileno(), _HAS_STARTED)
    try:
        arrays, attributes = _contents(sys.stdin.buffer.read(), h5py)
    except Exception as error:
        is_ours = isinstance(error, PermissionError)
        cause = error if is_ours else f"it is damaged ({type(error).__name__}: {error})"
        sys.stdout.buffer.write(str(cause).encode(errors="replace"))
        sys.exit(2)
    index = np.frombuffer(json.dumps([list(arrays), attributes]).encode(), np.uint8)
    np.savez(buffer := io.BytesIO(), *arrays.values(), index=index)
    sys.stdout.buffer.write(buffer.getvalue())
