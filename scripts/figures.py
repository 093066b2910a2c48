"""Reproduce the paper's seven figures, each into a folder of its own. Run it again to resume."""

import argparse
import subprocess
import sys
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smaller sizes and fewer trials")
    parser.add_argument("--out", default="runs/figures")
    parser.add_argument("overrides", nargs="*", help="passed on to every run, such as device=cuda")
    options = parser.parse_args()
    for number in range(1, 8):
        name, start = f"fig{number}" + "_quick" * options.quick, time.perf_counter()
        arguments = [f"experiment={name}", f"out={options.out}/{name}", *options.overrides]
        if status := subprocess.run([sys.executable, "-m", "torch_noiseinj", *arguments]).returncode:
            sys.exit(status)
        print(f"{name} took {time.perf_counter() - start:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()
