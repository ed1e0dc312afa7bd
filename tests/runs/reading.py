from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(run):
    """TensorBoard's curves, as {name: {step: value}}."""
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {name: {event.step: event.value for event in events.Scalars(name)} for name in events.Tags()["scalars"]}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
