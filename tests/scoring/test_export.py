import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import metasplit
from metasplit.errors import MetasplitError
from metasplit.runs import folder, shipped
from tests.helpers import make_pictures, write_split_folders


@pytest.fixture
def run(tiny, cli):
    run = metasplit.train(**tiny | {"method": "r2d2", "model.feature_length": 2, "train_way": 3, "train_queries": 1})
    metasplit.evaluate(run, shot=2)
    cli("export", f"run={run.path}", "output=kept/name")
    return run


def test_the_card_loads_the_weights_states_the_scores_and_gives_the_same_run(run, tiny, cli, monkeypatch):
    card = Path("kept/name/README.md").read_text(encoding="utf-8")
    (command,), (code,) = (re.findall(rf"```{language}\n(.*?)```", card, re.S) for language in ("sh", "python"))
    words = shlex.split(command.replace("DIR", tiny["data.root"]))[1:]
    assert "already done" in cli(*words, f"data.cache={tiny['data.cache']}")
    assert re.search(rf"\| 5 .*{100 * run.results['test']['accuracy']:.2f} ±", card)
    assert re.search(r"\| test +\| 3 +\| 2 ", card)
    assert tiny["data.root"] not in card + Path("kept/name/card.json").read_text(encoding="utf-8")

    names, best = {}, torch.load(run.path / "best.pt", weights_only=True)["weights"]
    monkeypatch.chdir("kept/name")
    exec(code, names)
    assert all(torch.equal(value, best[name]) for name, value in names["network"].state_dict().items())


def test_each_file_holds_only_its_own_tensors(run):
    for name in ("weights.pt", "method_state.pt"):
        tensors = torch.load(Path("kept/name", name), weights_only=True).values()
        assert {one.untyped_storage().nbytes() - one.nbytes for one in tensors} == {0}


def test_shipped_weights_serve_as_the_run_does_and_are_never_written_to(run, tiny, cli, monkeypatch):
    for module in (folder, shipped):
        monkeypatch.setattr(module, "SHIPPED", Path("kept").resolve())
    files, pictures = sorted(Path("kept").rglob("*")), Path(tiny["data.root"], "test")
    assert metasplit.predict("shipped:name", pictures, pictures) == metasplit.predict(run, pictures, pictures)
    scored = metasplit.evaluate(metasplit.load_run("shipped:name"), data={"root": tiny["data.root"]})
    assert (scored["test"], scored["path"]) == (run.results["test"], None)
    write_split_folders(Path("another copy"), make_pictures(seed=1))
    cli("evaluate", "run=shipped:name", "data.root=another copy", "output=scores.json")
    assert '"left_out_classes": {}' in Path("scores.json").read_text(encoding="utf-8")
    started = (metasplit.train(**tiny | {"steps": 0, "init_from": start}) for start in ("shipped:name", str(run.path)))
    assert len({one.path for one in started}) == 1
    assert "Use init_from" in cli("train", "extend=shipped:name", "steps=9", fails=True)
    assert "Choose from shipped:name" in cli("predict", "run=shipped:nam", "support=.", "query=.", fails=True)
    assert "already in use" in cli("export", f"run={run.path}", "output=kept/name", fails=True)
    assert sorted(Path("kept").rglob("*")) == files


def test_it_replaces_only_its_own_export_and_refuses_other_weights(run, tiny, cli):
    other = metasplit.train(**tiny | {"steps": 0})
    cli("export", f"run={run.path}", "output=kept/name")
    for output in ("kept/name", "kept", run.path, run.path / "best.pt"):
        assert "already in use" in cli("export", f"run={other.path}", f"output={output}", fails=True)
    cli("export", f"run={other.path}", "output=other")
    shutil.copy("other/weights.pt", "kept/name")
    with pytest.raises(MetasplitError, match="not those of its card"):
        metasplit.load_run("kept/name")
