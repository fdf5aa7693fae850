import shutil
from pathlib import Path

import torch

import metasplit
from tests.data.test_layouts import CLASSES, three
from tests.helpers import write_classes


def test_a_run_from_before_data_legacy_keeps_its_split_without_its_cache(tiny):
    write_classes(Path("root"), CLASSES)
    three("{}.txt", list)
    data = {"data.root": "root", "data.cache": "cache", "data.legacy": True}
    run = metasplit.train(**tiny | data | {"steps": 1, "eval.episodes": 2, "eval.val_episodes": 1})
    for path in run.path.glob("*.pt"):
        stored = torch.load(path, weights_only=True)
        del stored["settings"]["data"]["legacy"]
        torch.save(stored, path)
    shutil.rmtree("cache")
    assert run.results["data_fingerprint"] == "1188a7085b991a55"  # as release 0.1.0 split them
    assert metasplit.evaluate(run)["test"] == run.results["test"]
    assert metasplit.train(extend=run, steps=2).results["data_fingerprint"] == "1188a7085b991a55"
