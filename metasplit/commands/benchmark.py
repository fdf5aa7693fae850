"""usage: metasplit benchmark [key=value ...]

Times whole meta-steps and test episodes beside a plain PyTorch loop, and beside torchopt if it is installed."""

from collections.abc import Sequence
from pathlib import Path

from metasplit.analysis.tables import Table
from metasplit.benchmark.suite import BenchmarkSettings, run_benchmark
from metasplit.commands.arguments import parse_into
from metasplit.files import write_json


def main(arguments: Sequence[str]) -> None:
    options = parse_into(BenchmarkSettings, arguments, __doc__)
    report = run_benchmark(options)
    write_json(Path(options.output).expanduser(), report)
    title = (
        f"{report['hardware']}, {report['threads']} threads, torch {report['versions']['torch']}, "
        f"{report['precision']}, "
        f"{report['kernels']} kernels; {report['settings']['meta_batch']} tasks a step, median of {options.repeats}"
    )
    rows = [
        [
            *(row[key] for key in ("shape", "workload", "contender")),
            f"{row['tasks_per_second']:.2f}",
            "{median:.2f} ({min:.2f} to {max:.2f})".format(**row["time_ratio"]),
            "" if row["peak_mib"] is None else f"{row['peak_mib']:.0f}",
        ]
        for row in report["rows"]
    ]
    print(Table(title, ["shape", "workload", "contender", "tasks/s", "time ÷ metasplit's", "peak MiB"], rows).text())
    checks = [row["disagreement"] for row in report["rows"] if "disagreement" in row]
    exact, timed = (max(max(check[kind].values()) for check in checks) for kind in ("float64", "timed"))
    print(
        f"\nThe meta-gradients agree to {exact:.1g} in float64, and to {timed:.1g} in {report['precision']}.\nfile: "
        f"{options.output}"
    )
