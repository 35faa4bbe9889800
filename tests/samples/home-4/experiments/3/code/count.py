import determined as det

info, steps = det.get_cluster_info(), 0
with det.core.init() as core:
    if info.latest_checkpoint is not None:
        with core.checkpoint.restore_path(info.latest_checkpoint) as path:
            steps = int((path / "steps").read_text())
    steps += 3
    core.train.report_validation_metrics(steps, {"loss": 1 / steps})
    with core.checkpoint.store_path({"steps_completed": steps}) as (path, _):
        (path / "steps").write_text(str(steps))
