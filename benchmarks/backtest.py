"""Do proxy runs foresee what real runs find?

real_runs.json has each case's real runs, so they are never repeated, and what its proxies last measured.
Without a case, this trains nothing, and scores the forecasts that follow from those numbers.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import lm
from lm.config.expand import expand
from lm.launch.proxies import RealSweep, proxy_sets
from lm.launch.running.launchers import read_launcher
from lm.launch.scaling import Proxy
from lm.launch.sweep import run_proxies
from lm.reporting import analyse
from lm.reporting.forecast import extrapolate, read_forecast
from lm.reporting.statistics.t_test import Estimate, StandardDeviation

DATA = Path(__file__).with_name("real_runs.json")
SHARE_OF_FLOPS = 1 / 8
SIDES = {"helps": -1, "hurts": 1}
SUMMARY = (
    "it foresaw {called} of {effects} effects, got {wrong} the wrong way round, "
    "and had the truth in {held} of {changes} intervals"
)
Case = dict[str, Any]


def read_cases() -> dict[str, Case]:
    return json.loads(DATA.read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=read_cases(), help="train its proxies, and any real runs it lacks")
    if name := parser.parse_args().case:
        case = read_cases()[name]
        overrides = [*case["overrides"], "wandb.mode=disabled"]
        if "real" not in case:
            case["real"] = real_effects([*overrides, f"run.name={name}"])
        case |= proxy_effects([*overrides, f"run.name={name}_proxies"])
        DATA.write_text(json.dumps(read_cases() | {name: case}, indent=1) + "\n", encoding="utf-8")
    for name, case in read_cases().items():
        if "proxies" in case:
            print_case(name, case)


def real_effects(overrides: list[str]) -> dict[str, Any]:
    lm.sweep(*overrides)
    return {
        effect.name: {
            "difference": round(effect.estimate.difference, 5),
            "half_width": round(effect.estimate.half_width, 5),
            "verdict": effect.verdict,
        }
        for effect in analyse(expand(overrides).folder, planned_only=True).effects
    }


def proxy_effects(overrides: list[str]) -> Case:
    """As ablation.minutes does, but within a share of the FLOPs, so that every machine chooses the same proxies."""
    real = RealSweep(expand(overrides), "python -m benchmarks.backtest", read_launcher([]))
    folder = real.asked.folder
    seeds = real.seeds[0]
    most = SHARE_OF_FLOPS * sum(job.flops for job in real.plan.jobs)

    def flops(proxies: list[Proxy]) -> float:
        return sum(job.flops for proxy in proxies for job in real.plan_of(proxy, seeds, folder).jobs)

    small = [proxy for proxy in real.proxies if proxy.tokens * proxy.flops_per_token < most / len(real.plan.jobs)]
    # If none of lm's own sets is so cheap, two proxies that are closer in size will do, which is a harder test.
    sets = [*([small[0], proxy] for proxy in small[1:]), *proxy_sets(small)]
    proxies = next(proxies for proxies in reversed(sets) if flops(proxies) <= most)
    record = real.record(proxies, seeds, folder, minutes=0, next_step=None)
    run_proxies(real, record, folder, show=lambda _: None)
    return {
        "passes": round(record.real.passes),
        "parameters": record.real.parameters,
        "proxy_parameters": [proxy.size.parameters for proxy in record.copies],
        "share_of_flops": round(flops(proxies) / record.real.flops, 3),
        "proxies": {
            trend.name: [as_row(effect.estimate) for effect in trend.effects] for trend in read_forecast(folder).trends
        },
    }


def as_row(found: Estimate) -> list[float]:
    """The seeds, the difference, and the standard deviations of the seeds and of the text, each with its df."""
    return [round(value, 5) for value in (found.seeds, found.difference, *found.moderated, *found.text_error)]


def forecasts(case: Case) -> dict[str, tuple[float, float, float]]:
    found = {}
    for name, rows in case["proxies"].items():
        estimates = [
            Estimate(seeds, difference, None, StandardDeviation(sd, df), text_error=StandardDeviation(*of_text))
            for seeds, difference, sd, df, *of_text in rows
        ]
        found[name] = extrapolate(estimates, case["proxy_parameters"], case["parameters"], case["passes"])
    return found


def score(case: Case) -> Counter[str]:
    """A call is wrong where the real difference has the other sign, with or without a verdict."""
    counts: Counter[str] = Counter()
    for name, (_, low, high) in forecasts(case).items():
        real = case["real"][name]
        side = (low > 0) - (high < 0)
        counts["changes"] += 1
        counts["held"] += low <= real["difference"] <= high
        counts["effects"] += real["verdict"] in SIDES
        counts["called"] += SIDES.get(real["verdict"]) == side
        counts["wrong"] += side * real["difference"] < 0
    return counts


def print_case(name: str, case: Case) -> None:
    print(f"\n{name} ({case['use']}): proxies of {case['proxy_parameters']} parameters for {case['parameters']}")
    print("| Change | The real runs | The proxies | Forecast |\n|---|---|---|---|")
    for change, (forecast, low, high) in forecasts(case).items():
        real = case["real"][change]
        measured = ", ".join(f"{row[1]:+.3f}" for row in case["proxies"][change])
        expected = f"{forecast:+.3f} ({low:+.3f} to {high:+.3f})"
        print(f"| {change} | {real['verdict']}, {real['difference']:+.3f} | {measured} | {expected} |")
    print(f"Here {SUMMARY.format_map(score(case))}.")


if __name__ == "__main__":
    main()
