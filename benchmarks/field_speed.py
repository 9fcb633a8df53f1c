"""The neural field's fused step against eager torch, and its default configuration against the published one."""

import copy
import warnings

import dynrecon as dr
from benchmarks import figures
from benchmarks.cases import get_case
from benchmarks.harness import Row, parse_arguments, time_call, write_report

# The paper's gamma has a different scaling, so the published configuration uses the default weights, without the
# extra terms.
PUBLISHED_OBJECTIVE = dr.Objective(beta=1e-5, coherence=0, smoothness=0)
TIMEOUT_FACTOR = 10
MAX_PUBLISHED_STEP_COUNT = 400_000
QUICK_SIZE = 12
QUICK_STEP_COUNT = 5


def measure_step_rates(case_name: str, size: int | None, step_count: int) -> Row:
    """Time the same steps on the same samples, with `tuned` on and off. Without a schedule, all steps cost the same."""
    case = get_case(case_name, size)
    scan = case.simulate_scan()
    method = dr.NeuralField(steps=step_count, schedule=False)

    def measure_rate(tuned: bool) -> float:
        result = dr.reconstruct(scan, copy.replace(method, tuned=tuned), volume=case.volume, progress=False)
        seconds = result.history["seconds"]
        return (step_count - 1) / (seconds[-1] - seconds[0])  # excludes the first step, which compiles

    tuned_rate = measure_rate(tuned=True)
    eager_rate = measure_rate(tuned=False)
    ratio = tuned_rate / eager_rate
    return {"case": case_name, "tuned steps/s": tuned_rate, "eager steps/s": eager_rate, "ratio": ratio}


def compare_configurations(size: int | None, effort: float, max_step_count: int) -> list[Row]:
    """Run the published configuration for `TIMEOUT_FACTOR` times the default's seconds, and report its maximum PSNR."""
    case = get_case("squares", size)
    scan = case.simulate_scan()
    default_result, default_seconds = time_call(
        dr.reconstruct, scan, dr.NeuralField(), volume=case.volume, effort=effort, progress=False
    )
    psnr_history = []

    def record_progress(result: dr.Result) -> bool:
        psnr_history.append(case.score_result(result))
        return bool(result.history["seconds"][-1] >= TIMEOUT_FACTOR * default_seconds)

    method = dr.NeuralField.published(steps=max_step_count)
    published_result = dr.reconstruct(
        scan, method, volume=case.volume, objective=PUBLISHED_OBJECTIVE, progress=False, callbacks=[record_progress]
    )
    return [
        {"configuration": name, "steps": int(result.history["step"][-1]), "seconds": seconds, "PSNR": psnr}
        for name, result, seconds, psnr in [
            ("default", default_result, default_seconds, case.score_result(default_result)),
            ("published", published_result, published_result.history["seconds"][-1], max(psnr_history)),
        ]
    ]


def main() -> None:
    args = parse_arguments(__doc__)
    warnings.simplefilter("ignore", dr.FitWarning)  # these runs are deliberately short
    case_names = ["squares"] if args.quick else ["squares", "grains"]
    size = QUICK_SIZE if args.quick else None
    step_count = QUICK_STEP_COUNT if args.quick else 400
    rows = [measure_step_rates(case_name, size, step_count) for case_name in case_names]
    figure = figures.plot_bars(rows, ["case"], ["tuned steps/s", "eager steps/s"], "steps per second")
    write_report("field_step", rows, figure, args, steps=step_count)

    effort = 0.001 if args.quick else 1.0
    rows = compare_configurations(size, effort, QUICK_STEP_COUNT if args.quick else MAX_PUBLISHED_STEP_COUNT)
    figure = figures.plot_bars(rows, ["configuration"], ["PSNR"], "dB")
    write_report("field_configurations", rows, figure, args, objective=PUBLISHED_OBJECTIVE)


if __name__ == "__main__":
    main()
