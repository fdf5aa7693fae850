"""usage: metasplit benchmark [key=value ...]

Times meta-steps and test episodes beside a plain PyTorch loop, and beside torchopt if it is installed. The `parts` are
the default recipe, Conv-4 under a plain head with its pre-training, and a projection of vectors.
On a GPU it times both sets of kernels, with and without graphs, and writes a profile beside `output`."""

from collections.abc import Sequence
from typing import Any

from metasplit.analysis.tables import Table
from metasplit.benchmark.suite import BenchmarkSettings, run_benchmark
from metasplit.commands.arguments import parse_into
from metasplit.files import json_bytes
from metasplit.outputs import check_output, write_output
from metasplit.paths import user_path

PROFILED_KERNELS = 25


def main(arguments: Sequence[str]) -> None:
    options = parse_into(BenchmarkSettings, arguments, __doc__)
    output = user_path("output", options.output)
    check_output(output)
    report = run_benchmark(options)
    write_output(output, json_bytes(report))
    print(_times(report).text())
    if checks := [row["disagreement"] for row in report["rows"] if "disagreement" in row]:
        exact, timed = (max(max(check[kind].values()) for check in checks) for kind in ("float64", "timed"))
        has_brackets = any("executed_share_of_peak" in row for row in report["rows"])
        print(
            f"\nThe meta-gradients agree to {exact:.1g} in float64, and to {timed:.1g} in {report['precision']}.\n"
            f"The measured peak is {report['peak_multiply_adds_per_second'] / 1e9:.0f} billion multiply-adds a second, "
            "without AMX or tensor cores. A share counts those of direct convolutions"
            f"{'; in brackets are those that the C kernels really do' * has_brackets}.\n"
            f"kernels: {report['kernels']}. {report['kernels_reason']}"
        )
    print(f"file: {options.output}")
    if profiles := [_profile(row).text() for row in report["rows"] if "profile" in row]:
        write_output(output.with_suffix(".profile.txt"), "\n\n".join([*profiles, ""]).encode())
        print(f"profile: {output.with_suffix('.profile.txt')}")


def _times(report: dict[str, Any]) -> Table:
    settings = report["settings"]
    title = (
        f"{report['hardware']}, {report['threads']} threads, torch {report['versions']['torch']}, "
        f"{report['precision']}, {report['kernels']} kernels; "
        f"median of {settings['repeats']}"
    )
    header = ["shape", "workload", "contender", "tasks/s", "time ÷ metasplit's", "share of peak", "peak MiB"]
    on_gpu = ["launches a step", "graphs"] if "launches" in report["rows"][0] else []
    rows = [
        [
            *(row[key] for key in ("shape", "workload", "contender")),
            f"{row['tasks_per_second']:.2f}",
            "{median:.2f} ({min:.2f} to {max:.2f})".format(**row["time_ratio"]),
            (f"{row['share_of_peak']:.0%}" if "share_of_peak" in row else "")
            + (f" ({share:.0%})" if (share := row.get("executed_share_of_peak")) else ""),
            "" if row.get("peak_mib") is None else f"{row['peak_mib']:.0f}",
            *([str(row.get("launches", "")), ", ".join(row.get("cuda_graphs", []))] if on_gpu else []),
        ]
        for row in report["rows"]
    ]
    return Table(title, [*header, *on_gpu], rows)


def _profile(row: dict[str, Any]) -> Table:
    total = sum(kernel["microseconds"] for kernel in row["profile"])
    lines = [
        [f"{kernel['microseconds']:.0f}", str(kernel["launches"]), kernel["name"][:100]]
        for kernel in row["profile"][:PROFILED_KERNELS]
    ]
    title = f"{row['shape']}, {row['workload']}, {row['contender']}: {total:.0f} µs of GPU time in a step"
    return Table(title, ["µs", "launches", "kernel"], lines)
