"""The suite's results, as its JSON file holds them, in Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from onnxopt.cli.formatting import format_significant
from suite.backends import AUTO_TUNE, DEFAULT, NHWC, OPTIMIZER, OURS, BackendConfig
from suite.cases import DECODER_CASES, DEPLOYED, DEPLOYED_CASES, MODEL_CASES, PADDED_CASES
from suite.padding import Batching

T = TypeVar("T")
Results = Mapping[str, Any]

DECODING = "decoding"  # the name of the decoder cases' section
BEST = "onnxruntime at its best"
ONNXRUNTIME_SETUPS = DEFAULT, NHWC, OPTIMIZER, AUTO_TUNE
_TITLES = {case.name: case.title for case in MODEL_CASES}
_DECODER_CASES = {case.name: case for case in DECODER_CASES}
_DEPLOYED_NAMES = {case.name for case in DEPLOYED_CASES}
_PADDED_NAMES = {case.name for case in PADDED_CASES}


def format_markdown(suite: Results) -> str:
    return "\n\n".join(filter(None, format_sections(suite).values())) + "\n"


def format_sections(suite: Results) -> dict[str, str]:
    """By the names that mark their positions in docs/reference/benchmarks.md."""
    decoders = [case for case in suite["cases"] if case["name"] in _DECODER_CASES]
    deployed = [case for case in suite["cases"] if case["name"] in _DEPLOYED_NAMES]
    others = [case for case in suite["cases"] if case not in decoders + deployed]
    models = [case for case in others if case["name"] in _TITLES]
    layers = [case for case in others if case["name"] not in _TITLES]
    padded = [case for case in models if case["name"] in _PADDED_NAMES]
    unpadded = [case for case in models if case not in padded]
    hardware = (suite["hardware"] or {"name": f"Dry run on {suite['ran_on']}, not timed"})["name"]
    versions = ", ".join(f"{name} {version}" for name, version in suite["versions"].items())
    checked = suite["cases"] if suite["hardware"] is None else unpadded
    # Each group may be measured and published without the others.
    setup = f"{hardware}; {versions}."
    decoding = setup, format_decoder_tables(decoders), _format_notes(decoders)
    sections = {DECODING: "\n\n".join(filter(None, decoding))} if decoders else {}
    if deployed:
        parts = (
            setup,
            format_speed_table(deployed),
            _format_errors(deployed),
            _format_notes(deployed),
        )
        sections[DEPLOYED] = "\n\n".join(filter(None, parts))
    if not others:
        return sections
    return {
        "setup": f"{hardware}; {suite['export']} exports; {versions}.",
        "models": format_speed_table(unpadded),
        "padded": format_padded_tables(padded),
        "errors": _format_errors(checked),
        "optimizing": format_table(
            "Seconds (GEMMs)", get_column(models, "optimizations"), _format_optimization
        ),
        **format_footprints(models),
        "layers": format_speed_table(layers),
        "notes": _format_notes(others),
    } | sections


def format_decoder_tables(cases: Sequence[Results]) -> str:
    rates, shares, errors = {}, {}, {}
    for result in cases:
        case = _DECODER_CASES[result["name"]]
        token_count = case.length if case.phase == "prefill" else 1
        rates[case.title] = {
            name: f"{format_significant(1e3 * token_count / timing['latency']['median_ms'])} "
            f"({timing['speedup']:.2f}x)"
            for name, timing in result["timings"].items()
        }
        errors[case.title] = result["errors"]
        if bandwidth := result["memory_bandwidth"]:
            shares[f"{case.title}, of {bandwidth:.0f} GB/s"] = result["bandwidth_shares"]
    tables = (
        format_table("Tokens/s (speedup)", rates, str),
        format_table("Share of memory bandwidth", shares, "{:.0%}".format),
        format_table("Relative L2 error", errors, "{:.1e}".format),
    )
    return "\n\n".join(filter(None, tables))


def format_padded_tables(cases: Sequence[Results]) -> str:
    timed = [case for case in cases if case["timings"]]
    unpadded = BackendConfig(DEFAULT, batching=Batching.UNPADDED).name
    default_sorted, ours_sorted = (
        BackendConfig(runtime, batching=Batching.SORTED).name for runtime in (DEFAULT, OURS)
    )
    comparisons = {
        "Over one unpadded sequence at a time": (OURS, unpadded),
        "Both on sorted batches": (ours_sorted, default_sorted),
    }
    shares = get_column(timed, "padding_share")
    cells = {
        title: {"Padding": f"{shares[title]:.0%}"}
        | {
            heading: f"{ratios[ours] / ratios[baseline]:.2f}x"
            for heading, (ours, baseline) in comparisons.items()
            if {ours, baseline} <= ratios.keys()
        }
        for title, ratios in compute_speedups(timed).items()
    }
    tables = (
        format_speed_table(timed),
        format_table("onnxopt against onnxruntime", cells, str),
        _format_errors(timed),
    )
    return "\n\n".join(filter(None, tables))


def format_footprints(cases: Sequence[Results]) -> dict[str, str]:
    footprints = get_column(cases, "footprints")
    return {
        "start-up": format_table("Load / first run, ms", footprints, _format_start_up),
        "memory": format_table("MiB after runs / peak", footprints, _format_memory),
    }


def get_column(cases: Sequence[Results], field: str) -> dict[str, Any]:
    return {str(_TITLES.get(case["name"], case["name"])): case[field] for case in cases}


def compute_speedups(cases: Sequence[Results]) -> dict[str, dict[str, float]]:
    """Where onnxruntime ran with a CUDA graph too, the best of its set-ups is added."""
    by_case = {}
    for title, timings in get_column(cases, "timings").items():
        ratios = {name: timing["speedup"] for name, timing in timings.items()}
        setups = [ratios[name] for name in ratios if name.startswith(ONNXRUNTIME_SETUPS)]
        by_case[title] = ratios | ({BEST: max(setups)} if any("CUDA" in n for n in ratios) else {})
    return by_case


def format_speed_table(cases: Sequence[Results]) -> str:
    timings = {title: values for title, values in get_column(cases, "timings").items() if values}
    ratios = {title: values for title, values in compute_speedups(cases).items() if values}
    cells = {
        title: {name: f"{ratio:.2f}x" for name, ratio in values.items()}
        | {DEFAULT: f"{format_significant(timings[title][DEFAULT]['latency']['median_ms'])} ms"}
        for title, values in ratios.items()
    }
    if len(ratios) > 1:  # only for backends that ran every case, or the means would not compare
        cells["Geometric mean"] = {
            name: f"{statistics.geometric_mean(values[name] for values in ratios.values()):.2f}x"
            for name in list_columns(ratios)
            if name != DEFAULT and all(name in values for values in ratios.values())
        }
    return format_table("Speedup", cells, str)


def _format_errors(cases: Sequence[Results]) -> str:
    return format_table("Relative L2 error", get_column(cases, "errors"), "{:.1e}".format)


def _format_optimization(optimization: Results) -> str:
    counts = sorted(optimization["gemm_counts"].items())
    gemms = ", ".join(f"{count} {compute_type}" for compute_type, count in counts)
    return f"{optimization['seconds']:.1f} ({gemms or 'none'})"


def _format_start_up(footprint: Results) -> str:
    return " / ".join(format_significant(footprint[key]) for key in ("load_ms", "first_run_ms"))


def _format_memory(footprint: Results) -> str:
    on_gpu = "" if footprint["gpu_mib"] is None else f"; {footprint['gpu_mib']:.0f} on the GPU"
    return f"{footprint['after_runs_mib']:.0f} / {footprint['peak_mib']:.0f}{on_gpu}"


def _format_notes(cases: Sequence[Results]) -> str:
    absences = defaultdict(list)
    for case in cases:
        for name, reason in case["absent"].items():
            absences[name, reason].append(case["name"])
    lines = [
        *(f"- {case['name']} FAILED: {case['failure']}" for case in cases if case["failure"]),
        *(
            f"- No {name} in {f'{len(names)} cases' if names[1:] else names[0]}: {reason}"
            for (name, reason), names in absences.items()
        ),
    ]
    return "\n".join(lines)


def format_table(
    title: str, cases: Mapping[str, Mapping[str, T]], format_cell: Callable[[T], str]
) -> str:
    names = list_columns(cases)
    lines = [format_row([title, *names]), format_row(["---", *["---:"] * len(names)])]
    for case, values in cases.items():
        if values:
            lines.append(
                format_row([case, *(format_cell(values[n]) if n in values else "" for n in names)])
            )
    return "\n".join(lines) if names else ""


def list_columns(cases: Mapping[str, Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(name for values in cases.values() for name in values))


def format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
