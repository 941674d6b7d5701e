#!/usr/bin/env python3
"""Run clang-tidy on the project's C++ files, but for those that passed with the same inputs.

tidy.py BUILD_FOLDER CACHE_FOLDER
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEAVY_HEADERS = (
    *("ATen/core/Tensor.h", "ATen/ops/empty.h", "gtest/gtest.h", "nlohmann/json.hpp"),
    *("filesystem", "future", "random", "ranges", "span", "variant"),
)


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def toolchain_flags(compiler: str) -> list[str]:
    """Point clang at the headers of the GCC that builds the project."""
    libgcc = Path(output_of(compiler, "-print-libgcc-file-name"))
    flags = [f"--target={output_of(compiler, '-dumpmachine')}", f"--gcc-install-dir={libgcc.parent}"]
    sysroot = output_of(compiler, "-print-sysroot")
    return [*flags, f"--sysroot={sysroot}"] if sysroot else flags


def compile_flags(command: str) -> list[str]:
    """Keep what decides the meaning of the code, and so drop GCC's precompiled header."""
    words = shlex.split(command)
    return [
        word
        for before, word in zip(words, words[1:], strict=False)
        if word.startswith(("-D", "-I", "-isystem", "-std", "-m")) or before == "-isystem"
    ]


def with_includes(source: Path, found: set[Path]) -> set[Path]:
    found.add(source)
    for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        if ROOT / name not in found:
            with_includes(ROOT / name, found)
    return found


class PrecompiledHeaders:
    """Parsing LibTorch's headers is most of a file's time, so that is done once for each LibTorch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.built: dict[str, Path] = {}
        self.lock = threading.Lock()

    def flags_for(self, flags: list[str]) -> list[str]:
        libtorch = next((flag for flag in flags if flag.endswith("torch/csrc/api/include")), None)
        if libtorch is None:
            return []
        with self.lock:
            if libtorch not in self.built:
                self.built[libtorch] = self.build(self.folder / f"{len(self.built)}.h", flags)
        return ["-include-pch", str(self.built[libtorch])]

    @staticmethod
    def build(header: Path, flags: list[str]) -> Path:
        header.write_text(
            "".join(f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n" for name in HEAVY_HEADERS)
        )
        shared = [flag for flag in flags if not flag.startswith("-D")]
        built = header.with_suffix(".pch")
        options = ["-c", "-w", "-fpch-instantiate-templates", "-x", "c++-header"]
        subprocess.run(["clang", *shared, *options, str(header), "-o", str(built)], check=True)
        return built


def check(source: Path, flags: list[str], cache: Path, version: str, headers: PrecompiledHeaders) -> bool:
    inputs = [ROOT / ".clang-tidy", ROOT / "tests/.clang-tidy", *sorted(with_includes(source, set()))]
    key = json.dumps([version, flags, [path.read_text() for path in inputs]]).replace(str(ROOT), "")
    stamp = cache / hashlib.sha256(key.encode()).hexdigest()
    if stamp.exists():
        return True
    command = ["clang-tidy", "--quiet", str(source), "--", *flags, *headers.flags_for(flags)]
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main(build: Path, cache: Path, headers: PrecompiledHeaders) -> int:
    cache.mkdir(parents=True, exist_ok=True)

    def entries_of(folder: Path) -> list[dict[str, str]]:
        path = folder / "compile_commands.json"
        return json.loads(path.read_text()) if path.exists() else []

    entries = entries_of(build)
    toolchain = toolchain_flags(shlex.split(entries[0]["command"])[0])
    flags = {
        Path(entry["file"]).resolve(): compile_flags(entry["command"])
        for entry in entries_of(build / "wheel-cuda") + entries
    }
    folders = [path for path in ROOT.iterdir() if (path / "CMakeLists.txt").exists()] + [
        ROOT / "apps",
        ROOT / "examples",
    ]
    sources = sorted(source for folder in folders for source in folder.rglob("*.cpp"))
    need_cuda = [path for path in sources if path.stem.endswith("_cuda") or path.parent.name == "cuda_double"]
    for source in [path for path in need_cuda if path not in flags]:
        print(f"clang-tidy leaves out {source.relative_to(ROOT)}, which needs `make test-cuda-build` first")
        sources.remove(source)
    version = output_of("clang-tidy", "--version").splitlines()[1]

    def check_source(source: Path) -> bool:
        # A file that this build leaves out, such as a missing back end's, takes plain flags.
        own = flags.get(source, ["-std=c++20", f"-I{ROOT}"])
        return check(source, own + toolchain, cache, version, headers)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failed = list(pool.map(check_source, sources)).count(False)
    print(f"clang-tidy: {failed} of {len(sources)} files have findings")
    return 1 if failed else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), PrecompiledHeaders(Path(scratch))))
