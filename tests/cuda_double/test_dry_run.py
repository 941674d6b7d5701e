"""The CUDA build with job.device = "cuda", on the test double. `make test-cuda-build` runs this."""

import json
import os
import pickle
import re
import shutil
import subprocess

import pytest
from reference_run import REFERENCE, ROOT, assert_reference_run, assert_same_run, read_lines, reference_config
from safetensors.numpy import load_file

BUILD = ROOT / "build/wheel-cuda"
KEYS = dict(fsdp="data_parallel_shard", tp="tensor_parallel", pp="pipeline_parallel", cp="context_parallel")
KEYS["ddp"] = "data_parallel_replicate"
BFLOAT16 = "--training.mixed_precision_param=bfloat16"


def on(**degrees):
    ranks = 1
    for degree in degrees.values():
        ranks *= degree
    return [f"--nproc={ranks}", *(f"--parallelism.{KEYS[axis]}_degree={n}" for axis, n in degrees.items())]


class Double:
    def __init__(self, folder):
        self.folder = folder
        self.settings = {"LOG": folder / "calls"}

    def start(self, program, *arguments):
        variables = {f"MESHTRAIN_DOUBLE_{name}": str(value) for name, value in self.settings.items()}
        variables |= {"LD_PRELOAD": str(BUILD / "tests/cuda_double/libcuda.so.1"), "TMPDIR": str(self.folder)}
        variables |= {"MESHTRAIN_CACHE": str(self.folder), "OMP_WAIT_POLICY": "passive"}
        command = [BUILD / program, *map(str, arguments)]
        return subprocess.run(
            command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=600
        )

    def run(self, *arguments, status=0):
        result = self.start("bin/meshtrain", *arguments)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def train(self, name, *flags, device="cuda", status=0, config=None):
        fixed = [f"--job.dump_folder={self.folder / name}", f"--job.device={device}"]
        return self.run("train", config or reference_config(), *fixed, *flags, status=status)

    def metrics(self, name):
        return read_lines(self.folder / name / "metrics.jsonl")

    def calls(self):
        return (self.folder / "calls").read_text()


@pytest.fixture
def double(tmp_path):
    return Double(tmp_path)


def warnings_of(result):
    return [line for line in result.stderr.splitlines() if "was the slowest" not in line]


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        ("host tensor", "aten::add_ was given a host tensor"),
        ("host pointer", "FillNormal was given host memory"),
        ("read on the host", "Segmentation fault"),
        ("wrong device", "memory of the wrong device"),
        ("use after free", "memory that has been freed"),
        ("free in flight", "freed while another stream may be using it"),
        ("calls differ", "the ranks' NCCL calls differ"),
        ("opposite orders", "deadlock: no peer joins all-reduce"),
        ("first launch", "deadlock: no peer joins transfer"),
    ],
)
def test_the_double_refuses(double, case, complaint):
    double.settings["PATIENCE_SECONDS"] = 5
    result = double.start("tests/cuda_double/cuda_misuse", case)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_the_double_takes_correct_use_and_text_travels_over_nccl(double):
    result = double.start("tests/cuda_double/cuda_misuse", "none")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("degrees", [{}, dict(fsdp=2, tp=2), dict(pp=2, cp=2)], ids=str)
def test_the_main_job(double, degrees):
    """Trains, validates, saves, resumes and exports, and each gives what the CPU gives."""
    held_out = double.folder / "held-out.bin"
    held_out.write_bytes(b"".join(token.to_bytes(2, "little") for token in range(999)))
    flags = ["--validation.enable", f"--validation.dataset_path={held_out}"]
    flags += ["--validation.seq_len=32", "--validation.steps=1", "--lr_scheduler.total_steps=20"]
    flags += ["--checkpoint.async_mode=async", "--checkpoint.interval=4", "--checkpoint.last_save_in_hf"]
    double.train("cpu", *flags, device="cpu")
    first = double.train("run", *flags, *on(**degrees), "--training.steps=10")
    second = double.train("run", *flags, *on(**degrees))
    assert "test double" in first.stdout and "resumed from" in second.stdout
    assert warnings_of(first) == warnings_of(second) == []
    assert first.stdout.count("slower path: ") == first.stdout.count("no flash kernel takes float32") == 1
    assert_reference_run(double.folder / "run", degrees.get("fsdp", 1))
    ours, theirs = (
        [row[key] for row in double.metrics(name) for key in row if "val" in key] for name in ("run", "cpu")
    )
    assert len(ours) >= 2 and ours == pytest.approx(theirs, abs=1e-4)

    double.run("export", double.folder / "run", double.folder / "export")
    expected = load_file(double.folder / "cpu/checkpoint/hf-step-20/model.safetensors")
    for folder in ("export", "run/checkpoint/hf-step-20"):
        exported = load_file(double.folder / folder / "model.safetensors")
        assert exported.keys() == expected.keys()
        assert max(abs(exported[name] - expected[name]).max() for name in expected) < 1e-3

    calls = double.calls()
    assert "expandable segments" in calls and "AdamW\n" in calls and "cublasLtMatmul" in calls
    if degrees:
        assert "NCCL with error handling unset" in calls
        assert "CopyMatrices on a side stream" in calls


def test_eval_gives_the_scores_of_the_cpu(double):
    double.train(
        "saved", "--training.steps=2", "--checkpoint.enable", device="cpu", config=ROOT / "configs/compare.toml"
    )
    questions = [{"context": "ab" * i, "choices": ["c", "de", "fgh"], "label": 0} for i in range(1, 6)]
    (double.folder / "task.json").write_text(json.dumps(questions))

    def scores(*flags):
        result = double.run("eval", double.folder / "saved", "--choices", double.folder / "task.json", "--json", *flags)
        return sum(json.loads(result.stdout)["log_likelihoods"], [])

    expected = scores("--job.device=cpu")
    assert scores("--layout=pp=2,tp=2") == pytest.approx(expected, abs=1e-4)
    assert scores("--dtype=bfloat16") == pytest.approx(expected, abs=0.1)
    assert "cublasLtMatmul" in double.calls()
    assert "training.bitwise does not cover GPUs" in double.train("exact", "--training.bitwise", status=2).stderr


# Under cp=2, these samples have pieces of 128 tokens, which are whole tiles of cuDNN's.
LONG = ["--training.seq_len=512", "--training.local_batch_size=1", "--training.global_batch_size=1"]


@pytest.mark.parametrize(
    ("flags", "kernel", "slower_path"),
    [
        (on(fsdp=2, tp=2) + ["--parallelism.enable_async_tensor_parallel"], "cudnn", None),
        (on(cp=2) + LONG, "cudnn", None),
        (on(cp=2) + LONG + ["--parallelism.context_parallel_rotate_method=alltoall"], "cudnn", None),
        (on(cp=2) + LONG + ["--training.seq_len=256"], "flash", "multiple of 256 times cp"),
        (on(cp=2) + ["--model.document_mask", "--model.eos_id=13"], "flash", "no document masks"),
        (on(cp=2) + ["--model.sliding_window=5"], "flash", "no sliding windows"),
        (["--debug.deterministic"], "flash", "debug.deterministic"),
    ],
    ids=["async tp", "cp", "ring", "half a tile", "documents", "window", "deterministic"],
)
def test_bfloat16_takes_the_libraries_attention_and_names_any_slower_path(double, flags, kernel, slower_path):
    flags = [*flags, "--training.steps=4", "--checkpoint.no_enable"]
    on_cpu = double.train("cpu", *flags, device="cpu")
    result = double.train("run", *flags, BFLOAT16)
    # Changing the imported model's window or context is warned of on any device.
    assert warnings_of(result) == warnings_of(on_cpu)
    assert_same_run(double.metrics("run"), double.metrics("cpu"), 0.01)
    assert f"{kernel}_attention_backward" in double.calls()
    named = [line for line in result.stdout.splitlines() if line.startswith("slower path: ")]
    assert [slower_path in line for line in named] == [True] if slower_path else named == []


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_muon_with_groups_a_z_loss_and_layer_statistics(double, dtype, tolerance):
    flags = ["--optimizer.name=Muon", "--optimizer.groups=[{match='*.wk.*',frozen=true},{match='tok*',lr_factor=2}]"]
    flags += ["--training.z_loss=1e-3", "--metrics.layer_stats_freq=3", "--training.steps=3", "--checkpoint.no_enable"]
    double.train("cpu", *flags, device="cpu")
    result = double.train("run", *flags, *on(ddp=2, tp=2), f"--training.mixed_precision_param={dtype}")
    assert warnings_of(result) == []
    assert_same_run(double.metrics("run"), double.metrics("cpu"), tolerance)
    ours, theirs = (double.metrics(name)[-1] for name in ("run", "cpu"))
    fields = [field for field in theirs if "/layers." in field] + ["z_loss"]
    assert len(fields) > 10
    assert [ours[field] for field in fields] == pytest.approx([theirs[field] for field in fields], rel=3 * tolerance)


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B", "Interleaved1F1B", "ZBVZeroBubble"])
@pytest.mark.parametrize("micro_batches", [1, 4])
def test_no_schedule_deadlocks_on_a_kernels_first_launch(double, schedule, micro_batches):
    flags = [f"--parallelism.pipeline_parallel_schedule={schedule}", f"--training.local_batch_size={micro_batches}"]
    double.train("run", *on(pp=2), *flags, "--training.steps=2", "--lr_scheduler.total_steps=20")
    first, second = double.metrics("run")
    assert_same_run([first, second], read_lines(REFERENCE / "losses.jsonl")[:2])
    assert first["bytes_sent/pp"] == second["bytes_sent/pp"]


@pytest.mark.parametrize(
    ("model", "degrees", "dtype"),
    [
        ("qwen3_moe", {}, "bfloat16"),
        ("deepseek_v3", dict(fsdp=2, tp=2), "float32"),
        ("deepseek_v3", dict(pp=2, cp=2), "bfloat16"),
    ],
    ids=str,
)
def test_experts_give_the_reference(double, model, degrees, dtype):
    folder = REFERENCE.parent / model
    flags = [*on(**degrees), f"--parallelism.expert_parallel_degree={2 if degrees else 1}"]
    flags += [f"--training.mixed_precision_param={dtype}", "--training.steps=3", "--lr_scheduler.total_steps=12"]
    result = double.train("run", *flags, config=reference_config(model))
    assert warnings_of(result) == []
    assert_same_run(
        double.metrics("run"), read_lines(folder / "losses.jsonl")[:3], 5e-3 if dtype == "float32" else 0.03
    )
    assert ("experts take one GEMM each" in result.stdout) == (dtype == "float32")
    assert ("_grouped_mm" in double.calls()) == (dtype == "bfloat16")


HYBRID = "linear_pattern=LF document_mask=true eos_id=32"


@pytest.mark.parametrize(
    ("family", "options", "degrees", "dtype"),
    [
        ("gemma3_text", "logit_soft_cap=3 sliding_window=5 window_pattern=SF", dict(pp=2, cp=2), "bfloat16"),
        ("olmo2", "attention_gate=true rope_fraction=0.5 residual_scale=0.5 logit_divisor=2", dict(tp=2), "float32"),
        ("ministral3", "query_growth=0.5 rope_scaling=4 rope_type=yarn rope_original_context=8", {}, "float32"),
        # Every token takes all experts, so that rounding cannot change its choice.
        ("gpt_oss", "num_experts=4 top_k=4 sliding_window=5 swiglu_limit=1", dict(pp=2, cp=2), "bfloat16"),
        ("gpt_oss", "num_experts=3 top_k=3 sliding_window=5 swiglu_limit=1", dict(tp=2), "float32"),
        ("glm4_moe", "num_experts=2 shared_expert_gate=true activation=geglu", dict(pp=2), "float32"),
        ("qwen3_5_text", HYBRID, dict(pp=2, cp=2), "float32"),
        ("qwen3_next", HYBRID, dict(tp=2), "bfloat16"),
    ],
    ids=["gemma3_text", "olmo2", "ministral3", "gpt_oss bfloat16", "gpt_oss", "glm4_moe", "qwen3_5_text", "qwen3_next"],
)
def test_the_options_of_a_block_give_what_the_cpu_gives(double, family, options, degrees, dtype):
    flags = [f"--model.{option}" for option in f"name={family} n_layers=2 init_std=0.05 {options}".split()]
    length = 72 if options == HYBRID else 32  # The delta rule needs more than one chunk.
    flags += [f"--training.seq_len={length}", "--training.local_batch_size=2", "--training.global_batch_size=2"]
    flags += ["--training.steps=3", "--lr_scheduler.warmup_steps=0", "--optimizer.lr=1e-4"]
    flags += ["--metrics.log_freq=1", "--checkpoint.no_enable"]
    config = ROOT / "configs/demo.toml"
    double.train("cpu", *flags, "--training.mixed_precision_param=float32", device="cpu", config=config)
    flags += [f"--parallelism.expert_parallel_degree={2 if family == 'gpt_oss' else 1}"]
    result = double.train("run", *flags, *on(**degrees), f"--training.mixed_precision_param={dtype}", config=config)
    assert "failed its check" not in result.stderr
    assert len(double.metrics("run")) == 3
    assert_same_run(double.metrics("run"), double.metrics("cpu"), 1e-4 if dtype == "float32" else 0.03)


def count_calls(double, text, *flags, config=None):
    (double.folder / "calls").write_text("")
    shutil.rmtree(double.folder / "counted", ignore_errors=True)
    double.train("counted", *flags, "--checkpoint.no_enable", config=config)
    return double.calls().count(text)


@pytest.mark.parametrize(("ep", "waits_of_a_layer"), [(1, 0), (2, 1)])
def test_a_layer_of_experts_waits_for_the_gpu_only_for_an_all_to_all(double, ep, waits_of_a_layer):
    """Even where it is recomputed. A further micro-batch has four such layers on each of two ranks."""
    config = reference_config("qwen3_moe")
    flags = [*on(fsdp=2), f"--parallelism.expert_parallel_degree={ep}", "--activation_checkpoint.mode=full", BFLOAT16]
    one, two = (
        count_calls(
            double,
            "the host waits",
            *flags,
            f"--training.global_batch_size={batch}",
            "--training.steps=1",
            config=config,
        )
        for batch in (4, 8)
    )
    assert two - one == 2 * 4 * waits_of_a_layer


def test_the_host_waits_twice_in_a_step_and_once_more_to_look_for_zero_gradients(double):
    one, two, three = (count_calls(double, "the host waits", f"--training.steps={steps}") for steps in (1, 2, 3))
    assert (two - one, three - two) == (3, 2)


def test_the_waits_of_a_step_come_from_events(double):
    double.train("run", *on(pp=2, fsdp=2), "--training.steps=3", "--checkpoint.no_enable")
    for row in double.metrics("run"):
        parts = {name.removeprefix("seconds/"): value for name, value in row.items() if name.startswith("seconds/")}
        assert sum(parts.values()) == pytest.approx(row["step_seconds"], rel=0.02)
        assert min(parts[name] for name in ("compute", "optimizer", "fsdp", "pp", "bubble")) > 0
        assert row["memory_gib/activations"] > 0


def test_muon_takes_a_stack_of_experts_in_one_batch(double):
    config = reference_config("qwen3_moe")
    flags = ["--optimizer.name=Muon", "--training.steps=3", "--checkpoint.no_enable"]
    double.train("cpu", *flags, device="cpu", config=config)
    double.train("run", *flags, "--profiling.enable_profiling", "--profiling.profile_freq=3", config=config)
    assert_same_run(double.metrics("run"), double.metrics("cpu"), 5e-3)
    events = json.loads((double.folder / "run/profile_traces/step-3.json").read_text())["traceEvents"]
    spans = [event["name"] for event in events if event.get("cat") == "optimizer"]
    batches = [name for name in spans if re.fullmatch(r"Newton-Schulz \d+x\d+x\d+", name)]
    assert len(batches) == 4 * 3
    kernels = [event["name"] for event in events if event.get("cat") == "kernel"]
    assert "AdamW" in kernels and any(name.startswith("cublasLtMatmul of [8, ") for name in kernels)


def test_a_trace_ties_the_gpus_kernels_to_our_gemms_and_has_the_bytes_of_collectives(double):
    flags = ["--training.steps=4", "--profiling.enable_profiling", "--profiling.profile_freq=2"]
    assert warnings_of(double.train("run", *on(fsdp=2), *flags)) == []
    for step in (2, 4):
        trace = json.loads((double.folder / f"run/profile_traces/step-{step}.json").read_text())
        for process in (1, 2):
            events = [event for event in trace["traceEvents"] if event["pid"] == process]
            gemms = {e["args"]["External id"]: e["args"] for e in events if e["name"] == "meshtrain::matmul"}
            launched = [e["args"]["External id"] for e in events if e["name"].startswith("cublasLtMatmul")]
            assert gemms and set(gemms) <= set(launched)
            for gemm in gemms.values():
                result, left, right, _ = gemm["Input Dims"]
                assert (result, left[1]) == ([left[0], right[1]], right[0])
            gathers = [e["args"] for e in events if e["ph"] == "b" and e["name"].endswith("all-gather")]
            assert gathers and all(gather["bytes"] > 0 and gather["group_size"] == 2 for gather in gathers)


def read_snapshot(double, name, rank):
    snapshot = pickle.loads((double.folder / f"run/memory_snapshot/{name}/rank-{rank}.pickle").read_bytes())
    return snapshot["segments"], snapshot["device_traces"][rank]


def test_each_rank_writes_a_snapshot_of_its_memory_with_our_call_stacks(double):
    flags = ["--training.steps=3", "--profiling.enable_memory_snapshot", "--profiling.profile_freq=2"]
    assert warnings_of(double.train("run", *on(fsdp=2), *flags)) == []
    assert os.listdir(double.folder / "run/memory_snapshot") == ["step-2"]
    for rank in (0, 1):
        segments, history = read_snapshot(double, "step-2", rank)
        assert {segment["device"] for segment in segments} == {rank}
        assert {"alloc", "free_completed"} <= {event["action"] for event in history}
        assert any("meshtrain::nn::" in frame["name"] for event in history for frame in event["frames"])


def test_a_rank_that_runs_out_of_memory_leaves_a_snapshot(double, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.01")
    flags = ["--training.local_batch_size=2048", "--training.global_batch_size=2048"]
    assert "out of memory" in double.train("run", *flags, "--profiling.enable_memory_snapshot", status=1).stderr
    _, history = read_snapshot(double, "step-1-out-of-memory", 0)
    assert "oom" in {event["action"] for event in history}


def test_ranks_share_a_gpu_only_if_asked(double):
    double.settings["GPUS"] = 1
    assert "debug.share_gpu allows it" in double.train("run", *on(fsdp=2, tp=2), status=2).stderr
    assert warnings_of(double.train("run", *on(fsdp=2, tp=2), "--debug.share_gpu")) == []
    assert_reference_run(double.folder / "run", 2)
    assert "NCCL between hosts, on lo\n" in double.calls()


def test_check_reports_a_cudnn_that_throws_and_never_tries_that_shape_again(double):
    double.settings["SPOILED_KERNEL"] = "cuDNN"
    report = json.loads(double.run("check", "--json", status=1).stdout)
    (failed,) = (check for check in report["checks"] if not check["ok"])
    assert failed["name"] == "kernel cuDNN attention in bfloat16" and "no execution plans" in failed["detail"]


def test_a_run_that_does_not_fit_beside_what_else_is_on_the_gpu_is_refused(double):
    double.settings["TAKEN_MIB"] = 7 << 10
    flags = ["--training.local_batch_size=2048", "--training.global_batch_size=2048"]
    assert "NCCL's buffers and other processes leave 1.0 GiB of 8.0 GiB" in double.train("run", *flags, status=1).stderr


def test_train_replaces_a_wrong_kernel_and_says_so(double):
    double.settings["SPOILED_KERNEL"] = "GatedForward"
    assert "kernel for gated activation, SwiGLU failed its check" in double.train("run").stderr
    assert_reference_run(double.folder / "run", 1)


def test_check_names_a_wrong_kernel_and_passes_all_else(double):
    double.settings["SPOILED_KERNEL"] = "Rope"
    result = double.run("check", "--nproc=2", "--json", status=1)
    report = json.loads(result.stdout)
    details = {check["name"]: check["detail"] for check in report["checks"]}
    # The double's speed means nothing.
    failed = [check["name"] for check in report["checks"] if not check["ok"] and "speed" not in check["name"]]
    assert not report["ok"] and failed == ["kernel RoPE in float32", "kernel RoPE in bfloat16"]
    assert "kernel RoPE in float32" in result.stderr
    assert all(name in details["libraries"] for name in ("runtime 13.0", "cuBLASLt 13.", "cuDNN 9.", "NCCL 2."))
    assert all(name in details["kernels in bfloat16"] for name in ("GEMM (cuBLASLt)", "RoPE (the reference)", "(cuDNN"))
    assert "float32 and bfloat16" in details["layout tp=2 async"]
    assert details["layout fsdp=2,ep=2 with all experts active"].endswith("in bfloat16")
