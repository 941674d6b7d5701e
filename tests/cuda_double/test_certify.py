"""bench/certify.py with the CUDA wheel, on the CPU and on the test double. `make test-cuda-build` runs this."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from reference_run import ROOT

DOUBLE = ["env", f"LD_PRELOAD={ROOT}/build/wheel-cuda/tests/cuda_double/libcuda.so.1", "MESHTRAIN_DOUBLE_GPUS=1"]
# `check` compares its ranks' speed, which on two cores would depend on whatever else uses one of them.
CHECK_ON_ONE_CORE = f'case "$*" in *" check "*) exec taskset -c {min(os.sched_getaffinity(0))} "$@" ;; esac; exec "$@"'
PARTS = ("check", "tests", "training", "benchmark")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """What travels to a GPU machine: the tracked files and the wheel, with no build and no ../shared."""
    folder = tmp_path_factory.mktemp("carried") / "a checkout"
    for name in subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    shutil.copytree(os.environ["MESHTRAIN_TEST_WHEELS"], folder / "dist")
    assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) < 60 << 20
    return folder


def certify(checkout, folder, *flags, under=(), status=0):
    # No test may depend on having the cores to itself, so the parts get longer than on a GPU machine.
    limits = [f"--time-limit={part}=900" for part in PARTS]
    command = [os.environ["MESHTRAIN_TEST_PYTHON"], checkout / "bench/certify.py", folder, *limits, *flags]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "passive", "TMPDIR": str(folder.parent)}
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(checkout.parent / "compiled")
    command.append("--under=" + shlex.join(["bash", "-c", CHECK_ON_ONE_CORE, "bash", *map(str, under)]))
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=3000)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def results_in(folder):
    report = (folder / "report.md").read_text()
    return dict(re.findall(r"^\| (\w+) \| (passed|FAILED|not run) \|", report, re.MULTILINE)), report


def test_it_passes_on_the_cpu(checkout, tmp_path):
    certify(checkout, tmp_path / "out")
    results, report = results_in(tmp_path / "out")
    assert list(results.items()) == [(part, "passed") for part in PARTS]
    assert all(text in report for text in ("the CPU is checked", "None was taken", "torch.compile", "span of the host"))
    files = {file.name for file in (tmp_path / "out").iterdir()}
    assert files == {"report.md", "profile.json", *(f"{part}.log" for part in PARTS)}


def test_it_passes_on_one_gpu_of_the_double_with_every_axis(checkout, tmp_path):
    certify(checkout, tmp_path / "out", "--model.document_mask=true", "--model.eos_id=3", under=DOUBLE)
    results, report = results_in(tmp_path / "out")
    assert results == dict.fromkeys(PARTS, "passed")
    for layout in ("fsdp=2", "tp=2", "pp=2", "cp=2", "fsdp=2,ep=2 with experts"):
        assert f"ok      layout {layout}:" in report
    assert "the ranks share them" in report and "slower path: attention takes FlashAttention-2" in report
    assert "[       OK ] Gpu.ResumesARunOfTheCpuAndHandsItBack" in (tmp_path / "out/tests.log").read_text()
    assert re.search(r"% +[\d.]+ +\d+  cublasLtMatmul", report)
    events = json.loads((tmp_path / "out/profile.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    (optimizer,) = (event for event in events if event.get("cat") == "optimizer")
    (adamw,) = (event for event in kernels if event["name"] == "AdamW")
    assert abs(adamw["ts"] - optimizer["ts"]) < 60e6  # the two clocks have one origin


def test_a_spoiled_kernel_and_a_hang_fail_their_parts_and_no_other(checkout, tmp_path):
    hang = tmp_path / "hang.sh"
    hang.write_text(f'''case "$*" in *demo.toml*) sleep 3000 & echo $! >'{tmp_path}/pid'; wait ;; esac; exec "$@"''')
    under = ["bash", hang, *DOUBLE, "MESHTRAIN_DOUBLE_SPOILED_KERNEL=Rope"]
    result = certify(checkout, tmp_path / "out", "--time-limit=training=2", under=under, status=1)
    results, report = results_in(tmp_path / "out")
    assert results == dict(check="FAILED", tests="FAILED", training="FAILED", benchmark="passed")
    assert result.stderr == "error: these parts failed: check, tests, training\n"
    assert "These checks failed: kernel RoPE in float32, kernel RoPE in bfloat16" in report
    assert "FAILED On/Kernels.Rope/GpuFloat" in report and "It did not end within its 2 s" in report
    assert "kernel for RoPE failed its check" in report.partition("## check")[0]
    sleeper = Path("/proc", (tmp_path / "pid").read_text().strip(), "stat")
    assert not sleeper.exists() or " Z " in sleeper.read_text()


def test_it_replaces_no_file_but_its_own(checkout, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.md").write_text("mine")
    assert "not from an earlier report" in certify(checkout, tmp_path / "out", status=2).stderr
    assert (tmp_path / "out/report.md").read_text() == "mine"
