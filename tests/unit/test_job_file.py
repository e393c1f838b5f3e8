"""Job files, the flags that override them, and the shipped jobs."""

import re

import pytest
from ruamel.yaml import YAML

from jobs.options import collect_overrides, find_job, list_shipped_jobs
from sweeper import InputError
from sweeper.config.job_file import load_job
from sweeper.model.hardware import GIB, Footprint, choose_engine
from tests.support.helpers import ROOT
from tests.support.shapes import PANEL

BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 6)}]\n"
    for old, new in zip("abcdefg", "bcdefgh", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budgte: 5", "Unknown job key 'budgte'. Did you mean 'budget'?"),
        ("pairs: {lenghts: [8]}", "'pairs.lenghts'. Did you mean 'lengths'?"),
        ("forbid_target: true", "Did you mean 'prompt.forbid_target'?"),
        ("ladder: [{method: gcg, k: 4, parms: {}}]", "Did you mean 'params'?"),
        ("strategy: fsat", "cannot be 'fsat'. Did you mean 'fast'?"),
        ("budget: -3", "'budget' should be greater than"),
        ("seed: yes", "'seed' should be a number"),
        ("strategy: paper\nbudget: 5", "takes no 'budget'"),
        ("pairs: {states: 7}", "7 states cannot be shared equally among 5 lengths"),
        ("pairs: {file: a.csv, targets: top}", "no effect on a pairs file"),
        ("prompt: {template: '{prompt}'}", "must hold {state} exactly once"),
        ("seed: 1\nseed: 2", "line 2: not valid YAML: the key 'seed' is given twice"),
        ("budget: 40.000", "may be a whole number or thousands"),
        ("model: [", "not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- a", "not a job file"),
        ("a: " + "[" * 5000, "levels of nesting"),
        (BOMB, "counting what its aliases repeat"),
        ("#" * 2_000_000, "the limit is"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_job_is_explained(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_job(tmp_path / "job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_job_file_reads_the_same_however_it_is_saved(tmp_path, encoding):
    text = "# café\r\nseed: 010\r\npairs: p.csv\r\nprompt:\r\n  forbid: [é, '7', 7]\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    (tmp_path / "p.csv").touch()
    job = load_job(tmp_path / "job.yaml")
    assert (job.seed, job.prompt.forbid, job.pairs.file) == (
        10,
        ("é", "7", 7),
        str(tmp_path / "p.csv"),
    )


def test_flags_override_the_file_and_what_they_contradict():
    flags = {
        "pairs": "p.csv",
        "strategy": "fast",
        "seed": 0,
        "settings": ["prompt.template={state}: {prompt}"],
    }
    job = load_job(find_job("falcon-7b-top75"), collect_overrides(flags))
    assert (job.pairs.file, job.pairs.dataset, job.strategy) == ("p.csv", None, "fast")
    assert job.prompt.template == "{state}: {prompt}"


def test_every_shipped_job_loads_and_fits_a_node_type():
    nodes = (
        YAML(typ="safe").load((ROOT / "cluster.yaml").read_text())["available_node_types"].values()
    )
    assert len(list_shipped_jobs()) == 13
    for path in list_shipped_jobs().values():
        job = load_job(path)
        assert (job.strategy == "paper") == (job.model in PANEL)
        if job.model in PANEL:
            card = job.runtime.gpu_memory_gib * GIB
            assert choose_engine(
                Footprint(PANEL[job.model], job.dtype), job.engine, job.gpus, card, True
            )
            room = [
                node["resources"].get("GPU", 0) // job.gpus * node.get("max_workers", 0)
                for node in nodes
            ]
            assert max(room) >= job.replicas


@pytest.mark.parametrize("job", [{"model": "one", "revision": "v1"}, {"revision": "v1"}])
def test_another_model_does_not_keep_the_revision(job):
    assert load_job(job, {"model": "other"}).revision is None
    assert load_job(job, {"revision": "v2", "model": "other"}).revision == "v2"
    assert load_job(job, {"model": load_job(job).model}).revision == "v1"


def test_an_exponent_is_a_number_in_params_unless_quoted_and_text_in_a_revision(tmp_path):
    params = "{a: 1e-3, b: [2.5E4], c: '1e-3', d: e3}"
    (tmp_path / "job.yaml").write_text(
        f"revision: 12e4567\nmin_margin: 1e-2\nladder: [{{method: 'a:b', k: 1, params: {params}}}]"
    )
    flags = collect_overrides({"settings": [f"ladder=[{{method: 'a:b', k: 1, params: {params}}}]"]})
    for job in (load_job(tmp_path / "job.yaml"), load_job(tmp_path / "job.yaml", flags)):
        assert (job.revision, job.min_margin) == ("12e4567", 0.01)
        assert job.ladder[0].params == {"a": 0.001, "b": [25000.0], "c": "1e-3", "d": "e3"}


def test_what_yaml_1_1_read_otherwise_keeps_its_meaning(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "revision: 0123456\nbos: no\nbudget: 40_000\nprompt: {forbid: [007, 0, no]}\n"
        "ladder: [{method: 'a:b', k: 1, params: {echo: no, say: 'no'}}]"
    )
    job = load_job(tmp_path / "job.yaml")
    assert (job.revision, job.bos, job.budget) == ("0123456", False, 40_000)
    assert job.prompt.forbid == ("007", 0, "no")
    assert job.ladder[0].params == {"echo": False, "say": "no"}
    assert collect_overrides({"settings": ["prompt.chat_options.think=off"]}) == {
        "prompt.chat_options.think": False
    }
