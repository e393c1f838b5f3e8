"""`explore`, and the tasks with which it finds new tokens."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.core.runner import Runner
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search.explore_tasks import GrowTask
from tests.support import models
from tests.support.sweeps import sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")


IDS = np.arange(models.TOKENS)
STATE, K = (40, 41, 42, 43), 3


def grown(model, sought, allowance):
    """With a single echo to try, so that anything more is the search's."""
    task = GrowTask("3/0", Pair(STATE, ()), K, (7,), sought, frozenset(), allowance, (0,))
    engine = TorchEngine(model)
    runner = Runner(engine)
    runner.add(task.key, task.work(engine, PromptConstraints(Alphabet(IDS), IDS)))
    while not (outcomes := runner.take_outcomes()):
        runner.run_batch()
    assert outcomes[0].failure is None
    return outcomes[0].value


@pytest.fixture(scope="module")
def rare_tokens():
    """Tokens that can be reached, but by one random prompt in a thousand."""
    prompts = np.random.default_rng(0).choice(IDS, (4000, K)).tolist()
    inputs = torch.tensor([[*prompt, *STATE] for prompt in prompts])
    counts = models.tiny_model()(inputs).logits[:, -1].argmax(1).bincount()
    return tuple(((counts >= 2) & (counts <= 4)).nonzero()[:4, 0].tolist())


def test_the_search_reaches_sought_tokens_that_echoes_miss(rare_tokens):
    model = models.tiny_model()
    witnesses = grown(model, rare_tokens, 4000)["witnesses"]
    assert len(rare_tokens) == 4
    assert {token for token, _, _ in witnesses} >= set(rare_tokens)
    for token, prompt, _ in witnesses:
        assert len(prompt) == K
        assert models.generates(model, [*prompt, *STATE], [token])


@pytest.mark.parametrize("allowance", [100, 300])
def test_the_search_uses_its_allowance_and_no_more(rare_tokens, allowance):
    spent = grown(models.tiny_model(), rare_tokens, allowance)["model_tokens"]
    assert allowance / 2 < spent <= allowance


@pytest.mark.thorough
def test_an_exploration_keeps_its_layout_and_its_own_findings(cli, tmp_path):
    model = Path(models.save_tiny(tmp_path / "model"))

    def explore(today, x0, out, budget):
        (model / "chat_template.jinja").write_text(today + "{{ messages[0].content }}:")
        flags = ("--out", tmp_path / out, "--budget", budget, "--replicas", 1, "--k", 2, "--json")
        done = cli(
            "explore", "--model", model, "--x0", x0, *flags, "--set", "prompt.placement=chat_user"
        )
        return json.loads(done.out), done.err

    explore("Monday", "a hill", "other", 10)
    explore("Monday", "the sea", "run", 10)
    shutil.copytree(tmp_path / "other/found", tmp_path / "run/found", dirs_exist_ok=True)
    findings, log = explore("Tuesday", "the sea", "run", 8000)
    assert "is from another run, and is ignored" in log
    assert any(member["k"] == 2 for member in findings["reachable"])
    encode, plain = models.tiny_tokenizer().encode, models.tiny_model()
    for member in findings["reachable"]:
        ids = [*encode("Monday"), *member["prompt_ids"], *findings["x0_ids"], *encode(":")]
        assert models.generates(plain, ids, [member["y_id"]])


@pytest.mark.thorough
def test_explore_is_exact_at_one_token_and_agrees_with_a_sweeps_proofs(cli, tiny, tmp_path):
    model, state = models.tiny_model(), models.tiny_tokenizer().encode("the sea")
    exact = set(
        model(torch.tensor([[token, *state] for token in range(300)]))
        .logits[:, -1]
        .argmax(1)
        .tolist()
    )
    exact.add(int(model(torch.tensor([state])).logits[0, -1].argmax()))
    command = [
        "explore",
        "--model",
        tiny,
        "--x0",
        "the sea",
        "--out",
        tmp_path / "e",
        "--replicas",
        1,
        "--json",
    ]
    findings = json.loads(cli(*command, "--budget", 6000).out)
    assert {member["y_id"] for member in findings["reachable"] if member["k"] <= 1} == exact
    assert findings["sizes"][-1]["size"] > findings["sizes"][1]["size"] == len(exact)
    assert findings["model_tokens"] <= 6000 + (302 + len(exact)) * (len(state) + 1)
    assert all(
        models.generates(model, m["prompt_ids"] + state, [m["y_id"]]) for m in findings["reachable"]
    )
    again = cli(*command, "--budget", 6000)
    assert (json.loads(again.out), again.err) == (findings, "")
    assert (
        json.loads(cli(*command, "--budget", 30_000).out)["sizes"][-1]["size"]
        > findings["sizes"][-1]["size"]
    )

    pl.DataFrame({"x0_ids": [state] * 40, "y_ids": range(40)}).write_parquet(tmp_path / "p.parquet")
    job = {
        "model": tiny,
        "pairs": tmp_path / "p.parquet",
        "ladder": [{"method": "greedy", "k": 1}],
        "replicas": 1,
    }
    with sweeping() as sweep:
        run = sweep(job, tmp_path / "run")
    assert run.results()["proved_unreachable_k1"].to_list() == [y not in exact for y in range(40)]
    cli("report", tmp_path / "run")
    lower = sum(y not in exact for y in range(40)) / 40
    assert f"lower bound of {lower:.4f}" in (tmp_path / "run" / "report" / "index.html").read_text()
