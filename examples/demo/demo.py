"""Kills and preempts a trainer, resumes it, and compares with a run that never stopped.

usage: demo.py BIN_DIRECTORY
"""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 200
KILL_AFTER = 67
PREEMPT_AFTER = 111
ROOT = Path(__file__).resolve().parents[2]


def losses_of(output: str) -> dict[int, float]:
    rows = (line.split() for line in output.splitlines())
    return {int(step): float.fromhex(loss) for step, loss in rows}


def run_until(command: list[str], last_step: int, stop: signal.Signals) -> dict[int, float]:
    """Returns the losses that the trainer printed."""
    output = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stdout or []:
            output += line
            if int(line.split()[0]) == last_step:
                trainer.send_signal(stop)
    if trainer.returncode != (0 if stop == signal.SIGTERM else -stop):
        raise SystemExit(f"the trainer ended with status {trainer.returncode}")
    return losses_of(output)


def demo(binaries: Path, work: Path) -> bool:
    text = work / "docs.txt"
    text.write_bytes(b"".join(page.read_bytes() for page in sorted(ROOT.glob("docs/*/*.md"))))
    straight, interrupted = work / "straight", work / "interrupted"

    def trainer(file: Path, seed: int = 1, width: int = 48, order: str = "forward") -> list[str]:
        return [str(a) for a in (binaries / "demo_trainer", text, file, STEPS, seed, width, order)]

    print(f"1. Train a transformer on the docs for {STEPS} steps, with no stop.")
    expected = losses_of(subprocess.check_output(trainer(straight), text=True))
    print(f"   loss {expected[1]:.3f} -> {expected[STEPS]:.3f}")

    print(f"2. Train it again, and SIGKILL the trainer after step {KILL_AFTER}.")
    run_until(trainer(interrupted), KILL_AFTER, signal.SIGKILL)

    print(f"3. Resume, and send SIGTERM after step {PREEMPT_AFTER}, on which it saves.", flush=True)
    preempted = run_until(trainer(interrupted), PREEMPT_AFTER, signal.SIGTERM)

    print("4. Resume in a new process, with another seed and the parameters in reverse order.")
    command = trainer(interrupted, seed=2, order="reversed")
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    last = losses_of(result.stdout)
    resumed = preempted | last
    print("   " + result.stderr.strip().replace("\n", "\n   "))
    equal = sum(loss == expected[step] for step, loss in resumed.items())
    print(f"   steps {min(resumed)} to {STEPS}: {equal} of {len(resumed)} losses equal bit for bit")
    compare = [
        str(binaries / "optstate"),
        "diff",
        *(str(max(run.iterdir())) for run in (straight, interrupted)),
    ]
    difference = subprocess.run(compare, capture_output=True, text=True)
    print(f"   final weights, moments, schedule and generators: {difference.stdout.strip()}")

    print("5. Load the checkpoint into a wider model.")
    refused = subprocess.run(trainer(interrupted, width=64), capture_output=True, text=True)
    print("   " + "\n   ".join([*refused.stderr.splitlines()[:4], "  ..."]))

    exact = min(resumed) > 1 and equal == len(resumed) and difference.returncode == 0
    no_step_repeated = min(last) == max(preempted) + 1
    return exact and no_step_repeated and refused.returncode == 1 and "has shape" in refused.stderr


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        passed = demo(Path(sys.argv[1]), Path(folder))
    print("The resume was exact." if passed else "FAILED")
    sys.exit(0 if passed else 1)
