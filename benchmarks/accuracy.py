"""PSNR and seconds of each method, with default settings, on simulated scans."""

import dynrecon as dr
from benchmarks import figures
from benchmarks.cases import ALL_CASES, CASES
from benchmarks.harness import KEEP_OPTION, RunCache, parse_arguments, write_report
from benchmarks.runs import get_comparison_images, reconstruct_case

METHODS: dict[str, dr.Representation] = {
    "SIRT": dr.SIRT(window=16),
    "TV": dr.Grid(motion=False),
    "Grid": dr.Grid(),
    "NeuralField": dr.NeuralField(),
    "Transport": dr.Transport(),
    "default": dr.Auto(),
}


def main() -> None:
    args = parse_arguments(
        __doc__,
        cases={"nargs": "+", "choices": ALL_CASES, "default": list(CASES)},
        methods={"nargs": "+", "choices": METHODS, "default": list(METHODS)},
        effort={"type": float, "default": 1.0},
        seed={"type": int, "default": 0},
        keep=KEEP_OPTION,
    )
    case_names = args.cases[:1] if args.quick else args.cases
    effort = 0.005 if args.quick else args.effort
    cache = RunCache(args.keep)
    rows = []
    images = {}
    for case_name in case_names:
        runs = {name: cache(reconstruct_case, case_name, METHODS[name], effort, args.seed) for name in args.methods}
        rows.append({"case": case_name} | {name: str(run) for name, run in runs.items()})
        images[case_name] = get_comparison_images(case_name, runs)
    write_report("accuracy", rows, figures.plot_images(images), args)


if __name__ == "__main__":
    main()
