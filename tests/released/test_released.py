"""Programs that were written against a release must build and run against today's install."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
COMMITS = (Path(__file__).parent / "commits.txt").read_text().split()
NOT_LIBRARIES = {"apps", "examples", "tests"}
# These need Highway, Arrow, oneDNN, Gloo, PCRE2 or toml++, which the package never exported.
NEED_MORE = re.compile(r"-inl\.h$|gloo_declarations|simd_targets|toml_library|tokenizers/pattern")


def run(*command, cwd=ROOT):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def extract(commit, folder, *paths):
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, check=True, capture_output=True)
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def build(source, folder, prefix, *options):
    run("cmake", "-G", "Ninja", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *options)
    run("cmake", "--build", folder, "--parallel", 2)
    return folder


def headers_of(tree):
    names = (path.relative_to(tree) for path in tree.rglob("*.h"))
    return sorted(str(name) for name in names if name.parts[0] not in NOT_LIBRARIES)


def includes_of(tree, header):
    return re.findall(r'^#include "(.+)"', (tree / header).read_text(), re.MULTILINE)


def reached_from(tree, header, found):
    found.add(header)
    for name in set(includes_of(tree, header)) - found:
        reached_from(tree, name, found)
    return found


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.fixture(scope="session", params=COMMITS)
def release(request, tmp_path_factory):
    return request.param, extract(request.param, tmp_path_factory.mktemp("release"))


def test_each_header_brings_all_that_it_did(prefix, release):
    _, tree = release
    installed = prefix / "include/meshtrain"

    headers = headers_of(tree)
    assert len(headers) > 100
    missing = {}
    for header in headers:
        # Where a forwarding header leads first is where its own declarations went.
        before = {
            name if (ROOT / name).exists() else includes_of(installed, name)[0]
            for name in reached_from(tree, header, set())
        }
        if lost := before - reached_from(installed, header, set()):
            missing[header] = lost
    assert not missing


def test_example(prefix, release, tmp_path):
    _, tree = release
    name = "own_loop" if (tree / "examples/own_loop").exists() else "own_model"
    program = build(tree / "examples" / name, tmp_path, prefix) / name
    alone, sharded = ([float(loss) for loss in run(program, *mesh).split()] for mesh in ((1, 1), (2, 3)))
    assert len(alone) == 20 and alone[-1] < alone[0] / 4
    assert sharded == pytest.approx(alone, abs=1e-4)


def test_program(prefix, release, tmp_path):
    commit, tree = release
    source = extract(commit, tmp_path / "source", "apps")
    lines = [f'#include "{name}"\n' for name in headers_of(tree) if not NEED_MORE.search(name)]
    (source / "every_header.cpp").write_text("".join(lines))
    built = build(Path(__file__).parent, tmp_path / "build", prefix, f"-DRELEASE={source}")

    stored = "tests/checkpoint/format-1"
    results = []
    for name, program in (("old", built / "released_meshtrain"), ("new", prefix / "bin/meshtrain")):
        dump = tmp_path / name
        train = [program, "train", f"{stored}/config.toml", f"--job.dump_folder={dump}", "--job.device=cpu"]
        train += ["--checkpoint.enable", f"--training.token_cache={tmp_path}", "--lr_scheduler.total_steps=5"]
        run(*train, "--training.steps=3", "--nproc=4", "--parallelism.tensor_parallel_degree=2")
        run(*train, "--nproc=2", "--parallelism.pipeline_parallel_degree=2")
        run(program, "inspect", dump, "--verify")
        run(program, "export", dump, dump / "exported")
        planned = run(program, "plan", "configs/llama3_8b.toml", "--world-size=8", "--device=h100", "--json")
        evaluated = run(program, "eval", dump, "--data", f"{stored}/text.txt", f"--token-cache={tmp_path}")
        results.append(
            [
                [json.loads(line)["loss"] for line in (dump / "metrics.jsonl").read_text().splitlines()],
                (dump / "exported/model.safetensors").read_bytes(),
                json.loads(planned)["bytes_sent"],
                evaluated,
                run(program, "generate", dump, "--prompt=a", "--max-new-tokens=8", "--json"),
            ]
        )
    assert results[0] == results[1]
    logged = [json.loads(line)["loss"] for line in (ROOT / stored / "losses.jsonl").read_text().splitlines()]
    assert results[0][0] == pytest.approx(logged, abs=1e-4)
    run(built / "released_meshtrain", "compare", tmp_path / "old", tmp_path / "new")
