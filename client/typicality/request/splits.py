"""Recognize the names of train, validation and test splits in paths."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from typicality.errors import InputError

# A whole word, where a capital letter may start one: `train2017`, `seg_test` and `trainA`, but not `latest`.
SPLIT_WORD = re.compile(
    r"((?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?P<train>train(ing|val)?)|(?P<test>test(ing)?)|(?P<validation>val(id|idation)?|dev|eval(uation)?)"
    r"|(?P<other>holdout|unlabell?ed|unsupervised))(?i:set|data)?(?![a-z])(?!(?<=[A-Z])[A-Z])"
)
SPLIT_PREFILTER = re.compile("(?i)train|test|val|dev|holdout|unlabel|unsup")
FILLER = re.compile(r"(?i)[\W\d_]+|images?|imgs?|data|set|split")


def is_split_name(name: str) -> bool:
    return SPLIT_WORD.search(name) is not None


def check_single_shard_split(paths: Sequence[str]) -> None:
    """Raise InputError if the directories or file names of shards name several splits."""
    examples: dict[str, str] = {}
    has_other_shards = False
    for path in paths:
        splits = "/".join(sorted(set(map(_get_split, SPLIT_WORD.finditer(path)))))
        has_other_shards |= not splits
        examples.setdefault(splits, path)
    examples.pop("", None)
    # Beside other partitions, such as env=prod, env=dev and env=test are values of a column.
    if len(examples) > 1 and (not has_other_shards or any("train" in splits for splits in examples)):
        raise _create_error(examples.values())


def check_single_image_split(paths: Sequence[str]) -> None:
    """Raise InputError if sibling directories or files differ only in a split's name, or start with one.

    This is stricter than the test for shards, because `train` and `test tube` may be classes.
    """
    siblings: dict[tuple[str, str, bool], dict[str, str]] = defaultdict(dict)
    directories = {path.rpartition("/")[0] for path in paths}
    entries = {(parent, name, False) for path in directories for parent, name in _iter_components(path)}
    files = ((*path.rpartition("/")[::2], True) for path in paths)
    for parent, name, is_file in chain(sorted(entries), files):
        stem = name.rpartition(".")[0] if is_file else name
        for match in SPLIT_WORD.finditer(stem) if SPLIT_PREFILTER.search(stem) else ():
            is_prefix = is_file and match.start() == 0 and not stem[match.end() :].startswith(" ")
            remainder = "" if is_prefix else FILLER.sub("", stem[: match.start()] + stem[match.end() :])
            siblings[parent, remainder.lower(), is_file].setdefault(
                _get_split(match), posixpath.join(parent, name)
            )
    for examples in siblings.values():
        if len(examples) > 1:
            raise _create_error(examples.values())


def _iter_components(path: str) -> Iterator[tuple[str, str]]:
    """Yield the parent and the name of `path` and of each of its ancestors."""
    while path:
        path, _, name = path.rpartition("/")
        yield path, name


def _get_split(match: re.Match[str]) -> str:
    return next(split for split, text in match.groupdict().items() if text)


def _create_error(examples: Iterable[str]) -> InputError:
    return InputError(
        f"the data has several splits, which one index must not merge: {', '.join(examples)}; pass the "
        'directory of one split, or a glob such as "data/train*"'
    )
