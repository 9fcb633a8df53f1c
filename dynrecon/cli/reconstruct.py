"""`dynrecon reconstruct`."""

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

import dynrecon as dr
from dynrecon.cli import console, options, outputs, runtime
from dynrecon.cli.config import ConfigOption, get_recorded_options, list_input_options
from dynrecon.utils import disk_space

_INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, the shell convention


@options.add_scan_options
def reconstruct_scan(
    context: typer.Context,
    scan_options: dict[str, Any],
    scan: options.ScanArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The result's HDF5 file.")],
    config: ConfigOption = None,
    method: Annotated[
        str, typer.Option(help="default, template, transport, field, grid, tv, fbp or sirt.")
    ] = "default",
    window: Annotated[
        int | None, typer.Option(help="For fbp and sirt: the number of views per frame. By default, all.")
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="For networks: trident, siren, wire, mfn or relu; for field, also feature_grid.")
    ] = None,
    projector: Annotated[str | None, typer.Option(help="For grid and tv: astra or tomosipo.")] = None,
    size: options.SizeOption = None,
    pixel_size: options.PixelSizeOption = None,
    centre: options.CentreOption = None,
    shape: options.ShapeOption = None,
    alpha: Annotated[float | None, options.create_weight_option("the image's total variation")] = None,
    beta: Annotated[float | None, options.create_weight_option("the velocity's total variation")] = None,
    gamma: Annotated[float | None, options.create_weight_option("the optical flow term")] = None,
    motion: Annotated[str, typer.Option(help="flow, or mass if compression increases the density.")] = "flow",
    data_term: Annotated[
        str | None, typer.Option(help="least-squares (the default), poisson for few photons, or huber for outliers.")
    ] = None,
    photon_count: Annotated[
        float | None, typer.Option(help="For poisson: the mean count of an unattenuated ray.")
    ] = None,
    huber_threshold: Annotated[
        float | None, typer.Option(help="For huber: the residual, as a line integral, above which the loss is linear.")
    ] = None,
    support: Annotated[Path | None, typer.Option(help="A .npy or TIFF mask of where there may be material.")] = None,
    prior: Annotated[
        Path | None,
        typer.Option(help="The sample at the first time: a scan, an earlier result, or a .npy or TIFF image."),
    ] = None,
    initial: Annotated[Path | None, typer.Option(help="A result to start from, of any method and resolution.")] = None,
    effort: options.EffortOption = 1.0,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="The checkpoint file. By default, OUTPUT.ckpt, which is deleted on completion.")
    ] = None,
    frames: options.FramesOption = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write no HTML report.")] = False,
    overwrite: options.OverwriteOption = False,
    quiet: options.QuietOption = False,
) -> None:
    """Reconstruct a scan. A summary figure and an HTML report are written to the result's directory."""
    import numpy as np

    from dynrecon.cli import option_parsing, previews, prior_file, resource_estimates
    from dynrecon.result import list_inputs

    representation = option_parsing.create_representation(method, window=window, layer=layer, projector=projector)
    data = option_parsing.create_data_term(data_term, photon_count, huber_threshold)
    objective = dr.Objective(alpha=alpha, beta=beta, gamma=gamma, motion=motion, data=data)
    option_parsing.validate_size(size)
    checkpoint_path = checkpoint or outputs.get_default_checkpoint_path(output)
    inputs = list_input_options(context.params, context.default_map or {})
    with runtime.join_process_group(device) as (ranks, local_device), ExitStack() as stack:
        is_first_rank = ranks.index == 0
        output_paths = ranks.run_on_first(lambda: outputs.get_output_paths(output, checkpoint_path, not no_report))
        ranks.run_on_first(lambda: stack.enter_context(outputs.lock_output_paths(output_paths)))
        overwrite = overwrite or ranks.run_on_first(lambda: outputs.is_resuming(output, checkpoint_path))
        ranks.run_on_first(lambda: outputs.check_overwrite(output_paths, overwrite, inputs))

        initial_result = None if initial is None else dr.load_result(initial)
        loaded_scan = dr.load_scan(scan, **scan_options)
        loaded_prior = prior_file.read_prior(prior, scan_options)
        if is_first_rank:
            console.print_notes(loaded_scan.about["notes"])
            if isinstance(loaded_prior, dr.Scan):
                console.print_notes(f"--prior: {note}" for note in loaded_prior.about["notes"])
        referenced_inputs = list_inputs(loaded_scan, loaded_prior, initial_result)
        ranks.run_on_first(lambda: outputs.check_overwrite(output_paths, overwrite, referenced_inputs))
        volume = option_parsing.resolve_volume(loaded_scan.geometry.default_volume(), size, pixel_size, centre, shape)
        times = option_parsing.parse_frame_times(frames, np.unique(loaded_scan.times))
        output_bytes = resource_estimates.estimate_output_bytes(loaded_scan, volume, times, representation)
        ranks.run_on_first(lambda: disk_space.check_disk_space(output, output_bytes))

        is_interrupted = stack.enter_context(runtime.defer_interrupt())
        result = dr.reconstruct(
            loaded_scan,
            representation,
            volume=volume,
            objective=objective,
            support=option_parsing.read_array("--support", support),
            prior=loaded_prior,
            initial=initial_result,
            effort=effort,
            seed=seed,
            device=local_device,
            distributed=ranks.size > 1,
            progress=not quiet,
            checkpoint=checkpoint_path,
            interrupted=is_interrupted,
        )
        if is_first_rank:
            console.print_notes(previews.format_preview_notes(result))
            all_inputs = list(dict.fromkeys(inputs + result.settings["inputs"]))
            command_settings = {"command": get_recorded_options(context), "inputs": all_inputs}
            result = copy.replace(result, settings=result.settings | command_settings)
            outputs.write_outputs(result, loaded_scan, output, times, has_report=not no_report)
        if not result.stop_reason.finished:
            ranks.wait_for_all()  # torchrun kills the first rank soon after another one exits with an error status
            console.print_message("The result is unfinished. Run the same command again to resume.")
            raise typer.Exit(_INTERRUPTED_EXIT_STATUS)
        if is_first_rank and checkpoint is None:
            checkpoint_path.unlink(missing_ok=True)
