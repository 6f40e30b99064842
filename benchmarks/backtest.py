"""Do scaled-down copies foresee what real runs find? A repeat reuses every finished run."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import lm
from lm.config.expand import expand
from lm.launch.proxies import RealSweep, proxy_sets, size_of
from lm.launch.running.launchers import read_launcher
from lm.launch.scaling import Proxy
from lm.launch.sweep import run_proxies
from lm.reporting import Report, analyse
from lm.reporting.answers import make_report
from lm.reporting.forecast import Forecast
from lm.reporting.pages.document import compact, signed

REGIMES = {"one_pass": [], "eight_passes": ["train.epochs=8", "data.max_tokens=90000"]}
LEAGUE = ["train.steps=160", "data.max_tokens=null"]
SHARE_OF_FLOPS = 1 / 8
SIDES = {"helps": -1, "likely to help": -1, "hurts": 1, "likely to hurt": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path("runs"), help="where the runs go")
    root = parser.parse_args().root
    common = ["experiment=backtest", f"run.root={root}", "wandb.mode=disabled"]
    forecasts = {name: foresee([*common, *words, f"run.name={name}_copies"]) for name, words in REGIMES.items()}
    league = sweep([*common, *LEAGUE, "run.name=league_steps"])
    for name, words in REGIMES.items():
        print_scores(name, sweep([*common, *words, f"run.name={name}"]), forecasts[name], league)


def sweep(words: Sequence[str]) -> Report:
    lm.sweep(*words)
    return analyse(expand(list(words)).folder, planned_only=True)


def foresee(words: Sequence[str]) -> Forecast:
    """As ablation.minutes does, but within a share of the FLOPs, so that every machine chooses the same copies."""
    real = RealSweep(expand(list(words)), "python -m benchmarks.backtest", read_launcher([]))
    folder = real.asked.folder
    seeds = real.seeds[0]
    most = SHARE_OF_FLOPS * size_of(real.plan).flops

    def fits(proxies: list[Proxy]) -> bool:
        return sum(size_of(real.plan_of(proxy, seeds, folder)).flops for proxy in proxies) <= most

    small = [proxy for proxy in real.proxies if proxy.tokens * proxy.flops_per_token < most / len(real.plan.jobs)]
    proxies = next(filter(fits, reversed(list(proxy_sets(small)))))
    run_proxies(real, real.record(proxies, seeds, folder, minutes=0), folder, show=lambda _: None)
    return make_report(folder)


def print_scores(name: str, real: Report, forecast: Forecast, league: Report) -> None:
    record = forecast.record
    share = sum(copy.size.flops for copy in record.copies) / record.real.flops
    sizes = ", ".join(compact(copy.size.parameters) for copy in record.copies)
    print(f"\n{name}: copies of {sizes} parameters, for {share:.1%} of the FLOPs")
    print("| Change | The real runs | The copies | 160 steps |\n|---|---|---|---|")
    for effect, trend, short in zip(real.effects, forecast.trends, league.effects, strict=True):
        in_copies = ", ".join(signed(each.estimate.difference) for each in trend.effects)
        cells = [
            effect.name,
            f"{effect.outcome}, {signed(effect.estimate.difference)}",
            f"{trend.outlook} ({trend.doubt or 'sure'}), {in_copies}",
            f"{short.outcome}, {signed(short.estimate.difference)}",
        ]
        print(f"| {' | '.join(cells)} |")
    print("The copies:", score(real, {trend.name: trend.outlook for trend in forecast.trends}))
    print("160 steps:", score(real, {effect.name: effect.outcome for effect in league.effects}))


def score(real: Report, calls: Mapping[str, str]) -> str:
    """A call is wrong where the real difference has the other sign, with or without a verdict."""
    counts: Counter[str] = Counter()
    for effect in real.effects:
        side = SIDES.get(calls[effect.name], 0)
        counts["found"] += effect.outcome in SIDES
        counts["called"] += SIDES.get(effect.outcome) == side
        counts["wrong"] += side * (effect.estimate.difference or 0) < 0
    return f"called {counts['called']} of {counts['found']} effects, with {counts['wrong']} in the wrong direction"


if __name__ == "__main__":
    main()
