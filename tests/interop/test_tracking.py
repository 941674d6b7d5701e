"""MLflow's own server and client, and Weights & Biases in its offline mode."""

import base64
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from conftest import PROGRAM

ROOT = Path(__file__).resolve().parents[2]
NOT_METRICS = {"step", "timestamp", "slowest_host"}


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def wait_until(condition, seconds=240):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


class Server:
    def __init__(self, folder, port):
        self.port = port
        self.folder, self.uri, self.process = folder, f"http://127.0.0.1:{self.port}", None

    def answers(self):
        assert self.process.poll() is None
        try:
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(b"GET /health HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
                return b" 200 " in connection.recv(100)
        except OSError:
            return False

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={self.port}", "--workers=1"]
        self.process = subprocess.Popen(
            [*command, "--backend-store-uri=sqlite:///mlflow.db"],
            cwd=self.folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            start_new_session=True,
        )
        wait_until(self.answers)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture
def server(tmp_path, port):
    started = Server(tmp_path, port)
    try:
        started.start()
        yield started
    finally:
        started.kill()


def test_mlflow_has_every_step_across_outages_and_resumes(workspace, sizes, server):
    from mlflow import MlflowClient

    client = MlflowClient(server.uri)
    name = "it's <an> experiment & more"
    (workspace.folder / "config.toml").write_text(
        (workspace.folder / "config.toml").read_text()
        + "validation = {enable = true, allow_overlap = true, steps = 1, "
        + "sets = [{name = '../a*//', path = 'tokens.bin'}]}"
    )
    flags = f"{sizes} --metrics.mlflow_uri={server.uri}/ --metrics.layer_stats_freq=1 --lr_scheduler.total_steps=100"
    flags += " --lr_scheduler.min_lr_factor=0.1"
    experiment = f"--metrics.mlflow_experiment={name}"

    def the_run():
        found = client.get_experiment_by_name(name)
        runs = client.search_runs([found.experiment_id]) if found else []
        assert len(runs) <= 1
        return runs[0] if runs else None

    def sent(field):
        run = the_run()
        history = client.get_metric_history(run.info.run_id, field) if run else []
        return sorted((metric.step, metric.value) for metric in history)

    def logged(field):
        lines = (workspace.folder / "run/metrics.jsonl").read_text().split("\n")[:-1]
        return [(row["step"], row[field]) for row in map(json.loads, lines) if field in row]

    # More than a batch's 1,000 metrics. Then the server is away for the whole of a resume.
    workspace.train(f"{flags} --training.steps=40", experiment)
    server.kill()
    workspace.train(f"{flags} --training.steps=50 --nproc=2", experiment)
    assert "the same command sends them" in (workspace.folder / "run/meshtrain.log").read_text()

    # It comes back during another, which is held meanwhile so that the run stays short.
    command = [PROGRAM, "train", "config.toml", "--training.dataset_path=tokens.bin", "--job.dump_folder=run"]
    with subprocess.Popen(
        [*command, *flags.split(), experiment, "--training.steps=1000000", "--metrics.layer_stats_freq=0"]
        + ["--metrics.log_freq=20", "--validation.freq=100"],
        cwd=workspace.folder,
        stdout=subprocess.DEVNULL,
    ) as trainer:
        try:
            wait_until(lambda: (workspace.folder / "run/meshtrain.log").read_text().count("cannot send") == 2)
            trainer.send_signal(signal.SIGSTOP)
            server.start()
            trainer.send_signal(signal.SIGCONT)
            wait_until(lambda: len(sent("loss")) > 50)
            assert the_run().info.status == "RUNNING"
            trainer.terminate()
            assert trainer.wait(100) == 128 + signal.SIGTERM
        finally:
            trainer.kill()

    last = max(int(path.name.removeprefix("step-")) for path in (workspace.folder / "run/checkpoint").glob("step-*"))
    rows = workspace.train(f"{flags} --training.steps={last + 2}", experiment)
    run = the_run()
    assert run.info.status == "FINISHED" and run.info.run_name == "run"
    assert len(run.data.metrics) == len({field for row in rows for field in row} - NOT_METRICS)
    for field in ("loss", "grad_norm", "val_loss", "update_norm/layers.1", "tokens_seen"):
        assert sent(field) == logged(field), field
    assert run.data.params["model.dim"] == "42" and run.data.params["training.steps"] == "40"
    assert run.data.tags["resumed.training.steps"] == str(last + 2)


def test_a_rollback_leaves_the_abandoned_steps_to_a_run_of_their_own(workspace, sizes, server):
    from mlflow import MlflowClient

    client = MlflowClient(server.uri)
    flags = f"{sizes} --metrics.mlflow_uri={server.uri} --checkpoint.interval=2 --lr_scheduler.total_steps=10"
    abandoned = workspace.train(f"{flags} --training.steps=8")
    for steps in (4, 5):
        kept = workspace.train(f"{flags} --training.steps={steps} --checkpoint.load_step=2 --optimizer.lr=0.01")
    runs = client.search_runs([client.get_experiment_by_name("meshtrain").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["run", "run/abandoned-1"]
    for run in runs:
        rows = kept if run.info.run_name == "run" else abandoned
        history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss"))
        assert history == [(row["step"], row["loss"]) for row in rows]
        assert run.data.metrics["loss"] == rows[-1]["loss"]


@pytest.mark.parametrize("kind", ["token", "password"])
def test_credentials_reach_the_server_and_no_file(workspace, sizes, monkeypatch, kind):
    seen = []

    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_error(401, explain=f"hush-hush {seen[-1]}")

    encoded = base64.b64encode(b"me:hush-hush").decode()
    for name, value in (
        {"TOKEN": "hush-hush"} if kind == "token" else {"USERNAME": "me", "PASSWORD": "hush-hush"}
    ).items():
        monkeypatch.setenv(f"MLFLOW_TRACKING_{name}", value)
    with HTTPServer(("127.0.0.1", 0), Refuser) as refuser:
        threading.Thread(target=refuser.serve_forever, daemon=True).start()
        workspace.train(f"{sizes} --metrics.mlflow_uri=http://127.0.0.1:{refuser.server_port}")
        refuser.shutdown()
    assert set(seen) == {"Bearer hush-hush" if kind == "token" else f"Basic {encoded}"}
    assert "HTTP 401" in (workspace.folder / "run/meshtrain.log").read_text()
    written = b"".join(file.read_bytes() for file in (workspace.folder / "run").rglob("*") if file.is_file())
    assert b"hush-hush" not in written and encoded.encode() not in written
    refusal = workspace.refusal("train", "config.toml", "--metrics.mlflow_uri=http://me:hush-hush@127.0.0.1")
    assert "MLFLOW_TRACKING_PASSWORD" in refusal and "hush-hush" not in refusal


@contextmanager
def judging_batches(judge):
    """A server for which `judge(batch)` gives a status, an error code and headers, or None to take the batch.

    Yields the flag for it, and the (key, step) pairs that it has taken."""
    taken = []

    class Judging(BaseHTTPRequestHandler):
        def answer(self, status, body, headers):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer(200, {"experiment": {"experiment_id": "1"}}, {})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if refusal := self.path.endswith("log-batch") and judge(body):
                return self.answer(refusal[0], {"error_code": refusal[1]}, refusal[2])
            taken.extend((metric["key"], metric["step"]) for metric in body.get("metrics", []))
            self.answer(200, {"runs": [{"info": {"run_id": "1"}}]}, {})

    with HTTPServer(("127.0.0.1", 0), Judging) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"--metrics.mlflow_uri=http://127.0.0.1:{server.server_port}", taken
        finally:
            server.shutdown()


def pairs_of(rows):
    return {(key, row["step"]) for row in rows for key in row.keys() - NOT_METRICS}


def test_a_batch_that_a_busy_server_fails_is_sent_again(workspace, sizes):
    failures = [(400, "BAD_REQUEST", {})]
    with judging_batches(lambda batch: batch.get("metrics") and failures and failures.pop()) as (flag, taken):
        for _ in range(2):
            rows = workspace.train(sizes, flag)
    assert set(taken) == pairs_of(rows) and not failures


def test_a_server_is_left_alone_for_as_long_as_it_asks(workspace, sizes):
    times = []

    def judge(_batch):
        times.append(time.monotonic())
        return (429, "REQUEST_LIMIT_EXCEEDED", {"Retry-After": "6"}) if len(times) == 1 else None

    with judging_batches(judge) as (flag, taken):
        rows = workspace.train(sizes, flag)
    assert times[1] - times[0] >= 6 and set(taken) == pairs_of(rows)


def test_of_a_refused_batch_only_the_item_at_fault_is_left_out(workspace, sizes):
    def judge(batch):
        metrics = batch.get("metrics", [])
        if len(metrics) > 10:
            return 413, "", {}
        has_fault = any((metric["key"], metric["step"]) == ("mfu", 2) for metric in metrics)
        return (400, "INVALID_PARAMETER_VALUE", {}) if has_fault else None

    with judging_batches(judge) as (flag, taken):
        rows = workspace.train(sizes, flag)
    assert sorted(taken) == sorted(pairs_of(rows) - {("mfu", 2)})
    assert "refused a value of mfu" in (workspace.folder / "run/meshtrain.log").read_text()


def test_a_run_that_refuses_every_batch_is_not_taken_for_up_to_date(workspace, sizes):
    with judging_batches(lambda _batch: (400, "INVALID_PARAMETER_VALUE", {})) as (flag, _):
        workspace.train(sizes, flag)
    assert "may lack the last metrics" in (workspace.folder / "run/meshtrain.log").read_text()


def test_a_server_that_never_answers_does_not_fail_the_run(workspace, sizes):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert len(workspace.train(f"{sizes} --metrics.mlflow_uri=http://127.0.0.1:{silent.getsockname()[1]}")) == 3
    assert "may lack the last metrics" in (workspace.folder / "run/meshtrain.log").read_text()


def test_tensorboard_keeps_the_curves_of_an_earlier_run_in_the_folder(workspace, sizes):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    flags = f"{sizes} --metrics.enable_tensorboard --checkpoint.no_enable"
    logs = {"earlier-1": workspace.train(f"{flags} --training.steps=4"), ".": workspace.train(flags, "--debug.seed=1")}
    board = EventMultiplexer().AddRunsFromDirectory(str(workspace.folder / "run/tb")).Reload()
    assert board.Runs().keys() == logs.keys()
    for name, rows in logs.items():
        assert [event.value for event in board.Scalars(name, "loss")] == pytest.approx([row["loss"] for row in rows])


def wandb_records(file):
    """A short file is one block: a header, and then records, each after its checksum, length and kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = file.read_bytes()[7:]
    while rest:
        _, length, kind = struct.unpack("<IHB", rest[:7])
        assert kind == 1, "a record spans blocks"
        yield Record.FromString(rest[7 : 7 + length])
        rest = rest[7 + length :]


def test_tensorboard_files_reach_weights_and_biases(workspace, sizes, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(workspace.folder))
    workspace.train(f"{sizes} --metrics.enable_tensorboard --training.steps=2")
    rows = workspace.train(f"{sizes} --metrics.enable_tensorboard --training.steps=4")
    script = ROOT / "scripts/tensorboard_to_wandb.py"
    subprocess.run([sys.executable, script, "run"], cwd=workspace.folder, check=True, timeout=300)
    losses = [
        json.loads(item.value_json)
        for record in wandb_records(next(workspace.folder.glob("wandb/offline-run-*/*.wandb")))
        for item in record.history.item
        if "loss" in (item.key, *item.nested_key)
    ]
    assert losses == pytest.approx([row["loss"] for row in rows])
