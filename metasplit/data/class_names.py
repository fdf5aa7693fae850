"""Tells a name that means the same in any data set, such as `heron` or `n01532829`, from one that is only a number."""

import re
from collections.abc import Collection

WORDNET_ID = re.compile(r"n\d{8}")
COUNTING_WORDS = re.compile(r"(class|category|label|id|no|char|character|train|val|test)*")


def meaningful_names(names: Collection[str]) -> set[str]:
    """Among all the classes of one data set. `s1` and `s2` are numbers too, if no class is named otherwise."""
    words = {name: re.sub(r"[\W\d_]+", "", name).casefold() for name in names}
    only_counted = len(set(words.values())) == 1
    return {
        name
        for name in names
        if WORDNET_ID.fullmatch(name)
        or not (re.search(r"\d", name) and (only_counted or COUNTING_WORDS.fullmatch(words[name])))
    }
