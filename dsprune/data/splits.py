"""Which of the files in a folder are for training, for validation and for testing, as their names say."""

import re
from collections.abc import Sequence
from typing import NamedTuple

TRAIN, VALIDATION, TEST, OTHER = "train", "validation", "test", "other"
# The words by which the Hugging Face Hub knows splits.
WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
FILLERS = {"", "of", "part", "shard", "set", "split", "data"}
BETWEEN_WORDS = re.compile(r"[-._= 0-9]+")


class Label(NamedTuple):
    split: str
    is_plain: bool  # the name says nothing else, unlike "dev-notes.md"
    parent: str  # the folder in which that name stands


def label_of(path: str) -> Label | None:
    """The outermost plain name on the path counts, or else the innermost that has a split's word."""
    names, labels = path.lower().split("/"), []
    for depth, name in enumerate(names):
        if len(splits := {WORDS[word] for word in BETWEEN_WORDS.split(name) if word in WORDS}) == 1:
            stem = set(BETWEEN_WORDS.split(name.partition(".")[0])) - FILLERS
            parent = "".join(f"{folder}/" for folder in names[:depth])
            labels.append(Label(splits.pop(), bool(stem) and stem <= WORDS.keys(), parent))
    return next((label for label in labels if label.is_plain), labels[-1] if labels else None)


def splits_of(paths: Sequence[str]) -> list[str]:
    """The split of each path, which is relative to what the user named. Data that is all of one split is for use."""
    labels = list(map(label_of, paths))
    if 2 * labels.count(None) > len(labels):  # among ordinary documents, such a word is chance
        labels = [label if label and label.is_plain else None for label in labels]
    if len({label.split if label else TRAIN for label in labels}) < 2:
        return [TRAIN] * len(paths)
    # What lies beside a training split, such as all.jsonl, may hold the others too.
    beside = tuple({label.parent for label in labels if label and label.split == TRAIN})
    return [
        label.split if label else OTHER if path.lower().startswith(beside) else TRAIN
        for path, label in zip(paths, labels, strict=True)
    ]
