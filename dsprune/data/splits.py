"""Which of the files in a folder are for training, for validation and for testing, as their names say."""

import re
from collections.abc import Iterator, Sequence
from posixpath import basename, dirname
from typing import NamedTuple

from dsprune.data.formats import COMPRESSIONS, FORMATS, format_of
from dsprune.errors import UserError

TRAIN, VALIDATION, TEST, OTHER = "train", "validation", "test", "other"
# The words by which the Hugging Face Hub knows splits, and two more.
WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), TEST),
}
FILLERS = {"of", "v", "part", "shard", "set", "split", "data", "dataset", "arrow"}
FILLERS |= {suffix.strip(".2") for suffix in (*FORMATS, *COMPRESSIONS)}
WORD = re.compile(r"[^\W\d_]+")
UNMARKED_GAP = re.compile(r"(?<=[a-z])(?=[A-Z]|(?:data|set|split)(?![a-z])|dataset)")
OUT_APART = re.compile(r"(?<=h[eo]ld)[-_ ](?=out(?!-(?:text|chat)-\d))")  # but not in a packed folder's shards
PAGE = re.compile(r"\.(md|rst)(\.\w+)?$", re.IGNORECASE)
NAMES_SHOWN = 3


class Label(NamedTuple):
    split: str
    is_plain: bool  # the name says nothing else, unlike "dev-notes.md"
    parent: str  # the folder in which that name stands
    before: tuple[str, ...]  # the name's other words
    after: tuple[str, ...]

    @property
    def is_at_an_end(self) -> bool:
        return not (self.before and self.after)


def words_of(name: str) -> tuple[str, ...]:
    spaced = OUT_APART.sub("", UNMARKED_GAP.sub(" ", name).lower())
    return tuple(word for word in WORD.findall(spaced) if word not in FILLERS)


def label_of(path: str) -> Label | None:
    """The outermost plain name on the path counts, or else the innermost that has a split's word."""
    names, labels = path.split("/"), []
    for depth, name in enumerate(names):
        words = words_of(name)
        places = [at for at, word in enumerate(words) if word in WORDS]
        splits = {WORDS[words[at]] for at in places}
        if splits == {TRAIN} or (splits and TRAIN not in splits):
            stem = set(words_of(name.partition(".")[0]))
            parent = "".join(f"{folder}/" for folder in names[:depth])
            split, is_plain = TEST if TEST in splits else splits.pop(), bool(stem) and stem <= WORDS.keys()
            labels.append(Label(split, is_plain, parent, words[: places[0]], words[places[-1] + 1 :]))
    return next((label for label in labels if label.is_plain), labels[-1] if labels else None)


def meant_labels(paths: Sequence[str]) -> list[Label | None]:
    """Without those that are chance. A name that says more than its split needs another name to bear it out."""
    labels = list(map(label_of, paths))
    if 2 * labels.count(None) >= len(labels):  # a manual has pages on training and on testing
        labels = [None if PAGE.search(path) else label for path, label in zip(paths, labels, strict=True)]
    namesakes: dict[tuple[str, ...], set[str | None]] = {}
    openings: dict[tuple[str, ...], set[str]] = {}
    for path, label in zip(paths, labels, strict=True):
        rest = label.before + label.after if label else words_of(basename(path))
        namesakes.setdefault(rest, set()).add(label.split if label else None)
        if label and label.before:
            openings.setdefault(label.before, set()).add(label.split)

    def meant(path: str, label: Label) -> Label | None:
        if label.is_plain or len(namesakes[label.before + label.after]) > 1:
            return label
        is_likely = label.is_at_an_end or len(openings[label.before]) > 1
        return label if is_likely and format_of(path)[0] != "text" else None

    labels = [label and meant(path, label) for path, label in zip(paths, labels, strict=True)]
    if None in labels and not any(label and label.split == TRAIN for label in labels):
        alone = (it and not it.is_plain and len(namesakes[it.before + it.after]) < 2 for it in labels)
        if doubtful := [path for path, is_alone in zip(paths, alone, strict=True) if is_alone]:
            raise UserError(
                f"{', '.join(doubtful[:NAMES_SHOWN])} may be a test or validation split, or data like "
                f"{paths[labels.index(None)]}. Name the files to use one by one, or put splits in folders named "
                "test and validation"
            )
    return labels


def splits_of(paths: Sequence[str]) -> list[str]:
    """The split of each path, which is relative to what the user named. Data that is all of one split is for use."""
    labels = meant_labels(paths)
    if len({label.split if label else TRAIN for label in labels}) < 2:
        return [TRAIN] * len(paths)
    # What lies beside a training split, such as all.jsonl, may hold the others too, unless it is most of the files.
    beside = tuple({label.parent for label in labels if label and label.split == TRAIN})
    near = [label for path, label in zip(paths, labels, strict=True) if path.startswith(beside)]
    if 2 * near.count(None) > len(near):
        beside = ()
    return [
        label.split if label else OTHER if path.startswith(beside) else TRAIN
        for path, label in zip(paths, labels, strict=True)
    ]


def siblings(names: Sequence[str]) -> Iterator[dict[str, str]]:
    """Each set of the names that are splits of one another, as a shell makes them of `data/*` or `data/*/*`."""
    folders: dict[str, dict[str, str]] = {}
    for name in names:
        own, path = label_of(basename(name)), "/".join(name.split("/")[-2:])
        if not (own and own.is_plain) and (outer := label_of(path)) and not outer.parent:
            folders.setdefault(dirname(dirname(name)), {})[name] = path
        else:
            folders.setdefault(dirname(name), {})[name] = basename(name)
    for paths in folders.values():
        if any(label and label.split == TRAIN and label.is_at_an_end for label in map(label_of, paths.values())):
            splits = [TRAIN if split == OTHER else split for split in splits_of(list(paths.values()))]
            if len(set(splits)) > 1:
                yield dict(zip(paths, splits, strict=True))
