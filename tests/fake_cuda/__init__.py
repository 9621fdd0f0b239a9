"""A CUDA device for a CPU build of torch. Its tensors have shapes, types and a device, and no values.

Import this package before torch, in a process of its own. It needs g++.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def _load_device_stub():
    assert "torch" not in sys.modules, "the stub has to come before torch's own symbols"
    (torch_folder,) = importlib.util.find_spec("torch").submodule_search_locations
    libraries = Path(torch_folder, "lib")
    if (libraries / "libtorch_cuda.so").exists():
        sys.exit("Fake CUDA is for a CPU build of torch.")
    with tempfile.TemporaryDirectory() as folder:
        stub = Path(folder, "stub.so")
        command = ["g++", "-std=c++20", "-fPIC", "-shared", Path(__file__).with_name("stub.cpp"), "-o", stub]
        command += ["-I", Path(torch_folder, "include"), "-L", libraries, f"-Wl,-rpath,{libraries}"]
        subprocess.run([*command, "-lc10", "-Wl,--no-as-needed", "-ltorch_cpu"], check=True)
        ctypes.CDLL(str(stub), os.RTLD_GLOBAL)


_load_device_stub()
