import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.data import fuzz


def capped():
    logging.disable()
    fuzz.cap_resources()
    return fuzz.fuzz(16, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_damaged_files_give_only_stores_and_short_errors():
    """In a process of its own, because it caps its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        outcomes = pool.submit(capped).result()
    assert {outcome.split(": ")[1] for outcome in outcomes} == {"opened", "refused"}, outcomes
