"""Multiple-choice scoring, beside lm-evaluation-harness."""

import sys

from harness import PEER_ALLOCATOR, PROGRAM, SCRATCH, execute, print_table, seconds_of
from lm_eval_peer import smollm2, write_questions


def choices(_dtype_flag: str, rounds: int) -> None:
    """100 made-up questions on SmolLM2-135M, in float32. Only our time includes starting and loading."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    questions = SCRATCH / "questions.jsonl"
    write_questions(questions, 100, most_sentences=4)
    command = [str(PROGRAM), "eval", smollm2(), f"--choices={questions}", "--job.device=cpu"]
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        times.setdefault("meshtrain", []).append(seconds_of(lambda: execute(command)))
        for batch in (8, 32):
            output = execute([sys.executable, "bench/lm_eval_peer.py", str(questions), str(batch)], PEER_ALLOCATOR)
            seconds = float(output.split("seconds: ")[-1].split()[0])
            times.setdefault(f"The harness, in batches of {batch}", []).append(seconds)
    ours = min(times["meshtrain"])
    print_table(
        ["Run", "Time", "Over ours"], [[n, f"{min(t):.1f} s", f"{min(t) / ours:.2f}"] for n, t in times.items()]
    )
