"""What the compilers make of the kernels, and where that is kept."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core.registry import cpu_target

from brainscale.runtime import jit

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("capability", "dtype", "sizes"), [(90, "bfloat16", (64, 128, 16)), (80, "float32", (12, 24, 16))]
)
def test_the_triton_kernels_compile_without_atomics_or_heavy_spills(tmp_path, capability, dtype, sizes):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_triton", *map(str, (capability, dtype, *sizes))]
    compiled = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    names = {"_convolve", "_spread_back", "summarise", "chain", "forward", "backward"}
    assert {kernel["name"].removesuffix("_kernel") for kernel in compiled} == names
    for kernel in compiled:
        assert kernel["target"] == f"sm_{capability}" and kernel["atomics"] == 0, kernel
        assert kernel["spilled_bytes"] <= 128 and kernel["shared_bytes"] <= 48 * 1024, kernel


@pytest.fixture
def read_only_install(tmp_path, monkeypatch):
    """A file stands where the package's folder would be, which stops root from writing there too."""
    (tmp_path / "package").touch()
    monkeypatch.setattr(jit, "__file__", str(tmp_path / "package/jit.py"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    jit.cache_root.cache_clear()
    jit._version.cache_clear()


def double(x):
    return 2 * x


def start_anew():
    """Compiles as a new process would, and says whether the cache had it."""
    jit.cache_root.cache_clear()
    jit._version.cache_clear()
    function = jit.compiled()(double)
    assert function(2) == 4
    return bool(function.stats.cache_hits)


def test_a_read_only_install_caches_for_the_user_and_apart_for_each_cpu(
    read_only_install, tmp_path, monkeypatch
):
    assert [start_anew(), start_anew()] == [False, True]
    with monkeypatch.context() as other_node:
        other_node.setattr(type(cpu_target.target_context.codegen()), "magic_tuple", lambda _: ("other",))
        assert not start_anew()
    assert start_anew()
    assert len(list(tmp_path.glob("cache/brainscale/numba-*"))) == 2


def test_kernels_still_run_where_nothing_can_be_written(read_only_install, tmp_path):
    (tmp_path / "cache").touch()
    assert [start_anew(), start_anew()] == [False, False]


@pytest.mark.parametrize("writable", ["home", "cache", "nothing"])
def test_triton_has_a_cache_whatever_can_be_written(read_only_install, tmp_path, monkeypatch, writable):
    from triton.runtime.cache import FileCacheManager

    for name in {"home", "cache"} - {writable}:
        (tmp_path / name).touch()
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that it is put back
    monkeypatch.delenv("TRITON_CACHE_DIR")
    jit.prepare_triton_cache()
    written = Path(FileCacheManager("key").put(b"compiled", "kernel"))
    assert written.read_bytes() == b"compiled"
    assert written.is_relative_to(tmp_path / writable) == (writable != "nothing")


def test_a_change_to_a_neighbouring_source_starts_a_new_cache(tmp_path):
    versions = set()
    for text in ("LANES = 8", "LANES = 4"):
        (tmp_path / "simd.py").write_text(text)
        versions.add(jit._version.__wrapped__(tmp_path))
    assert len(versions) == 2
