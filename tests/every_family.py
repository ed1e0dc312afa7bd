"""A small model of any family, and a run that takes it through every stage."""


def job_for(family, folder, text):
    job = JOB | {"model": str(save_any(family, folder / family))}
    if family in SEEING:
        return job | {"data": str(tiny_vision.conversations(folder / "data", 60)), "images.prune_tower": True}
    return job | {"data": str(text), "images.text_only": family == "gemma3"}
