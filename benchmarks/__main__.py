"""Run benchmarks, each in a fresh process, and write their sections of docs/performance.md."""

import argparse
import sys
import traceback
from pathlib import Path

import torch

from benchmarks.report import table_of, write_machine, write_section
from benchmarks.results import results_of
from benchmarks.timing import in_fresh_process

NAMES = (
    "first_step",
    "reading",
    "packed",
    "replicas",
    "stores",
    "saving",
    "checksums",
    "resuming",
    "surgery",
    "qlora",
    "kernels",
    "recording",
    "models",
    "table",
    "commands",
    "gpu_code",
    "gpu",
)
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--dry-run", action="store_true", help="print, and leave the page alone")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"no benchmark is called {', '.join(unknown)}. Use {', '.join(NAMES)}.")
    runnable = [name for name in NAMES if name != "gpu" or torch.cuda.is_available()]
    if not set(options.names) <= set(runnable):
        parser.error("gpu needs a CUDA or ROCm device, and torch finds none.")

    if not (options.names or options.dry_run):
        write_machine(PAGE)
    failed = []
    for name in options.names or runnable:
        print(f"\n## {name}\n", flush=True)
        try:
            results = in_fresh_process(results_of, name)
        except Exception:  # the others take minutes, and are still worth having
            traceback.print_exc()
            failed.append(name)
            continue
        print(table_of(results), flush=True)
        if results and not options.dry_run:
            write_section(PAGE, name, results)
    if failed:
        print(f"\nFailed, and left as they were: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
