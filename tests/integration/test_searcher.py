"""Searching from Python: loaded models, pairs as objects, and runs in a notebook."""

import copy
import gc
import os
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import peft
import polars as pl
import pytest
import torch

import sweeper
from sweeper import InputError, Searcher, open_run
from sweeper.experiments.stages import ClimbStage
from sweeper.report.comparison import list_differences
from sweeper.report.names import name_subjects
from tests.support.helpers import write_pairs
from tests.support.models import assert_witnesses_hold, generates, load, tiny_model, tiny_tokenizer

PAIRS = [("The sky is", " a"), ("One, two,", " the"), ("It was", "s")]
X0, Y = map(list, zip(*PAIRS, strict=True))


@pytest.fixture(scope="module")
def searcher(tiny):
    return Searcher(load(tiny), tiny_tokenizer(), budget=3000)


@pytest.fixture(scope="module")
def from_tuples(searcher):
    return searcher.sweep(PAIRS, budget=60).results()


def own_token(model, ids):
    return [int(model(torch.tensor([ids])).logits[0, -1].argmax())]


def with_lora(model, **settings):
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    "given",
    [
        [{"x0": x0, "y": y} for x0, y in PAIRS],
        {"x0": X0, "y": Y},
        zip(X0, Y, strict=True),
        pd.DataFrame({"x0": X0, "y": Y, "y_ids": np.nan}, index=[7, 3, 5]),
        pl.DataFrame({"question": X0, "answer": Y}),
        datasets.Dataset.from_dict({"x0": X0, "y": Y}),
        [
            (np.array(tiny_tokenizer().encode(x)), torch.tensor(tiny_tokenizer().encode(y)))
            for x, y in PAIRS
        ],
    ],
    ids=lambda given: type(given).__name__,
)
def test_every_form_of_pairs_gives_the_same_run(searcher, from_tuples, given):
    assert from_tuples["x0"].to_list() == X0
    assert searcher.sweep(given, budget=60).results().equals(from_tuples)


def test_a_loaded_model_finds_what_its_name_does_and_comes_back_as_it_was(tiny, tmp_path):
    model, pairs = load(tiny).train(), write_pairs(tmp_path / "p.jsonl", 6)
    model.transformer.h[0].eval().requires_grad_(False)

    def state():
        modules = [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()]
        weights = [(w.requires_grad, w.grad, w.stride(), w.tolist()) for w in model.parameters()]
        return modules, weights, model.config.to_dict(), model.config._attn_implementation

    before = state()
    with torch.inference_mode(), torch.autocast("cpu"):
        results = Searcher(model, tiny_tokenizer()).sweep(pairs, budget=3000).results()
    assert state() == before
    assert_witnesses_hold(model.eval(), results)
    named = Searcher(tiny).sweep(pairs, budget=3000).results()
    assert results["k", "prompt_ids"].equals(named["k", "prompt_ids"])


def test_a_pair_that_needs_no_prompt_takes_one_pass_and_training_counts_at_once():
    model, passes = tiny_model(), []
    searcher, said = Searcher(model, tiny_tokenizer()), own_token(model, [5, 6, 7])
    with model.transformer.register_forward_hook(lambda *_: passes.append(1)):
        assert searcher.reach([5, 6, 7], said).k == 0
    assert len(passes) == 1
    model.transformer.ln_f.weight.data *= -1
    outcome = searcher.reach([5, 6, 7], said, budget=500)
    assert outcome.k != 0 and searcher.reach([5, 6, 7], own_token(model, [5, 6, 7])).k == 0


def test_an_adapter_counts_and_one_that_would_be_dropped_is_refused(tmp_path):
    model = with_lora(tiny_model("llama"), lora_alpha=64)
    searcher = Searcher(model, tiny_tokenizer(), budget=3000)
    pairs = write_pairs(tmp_path / "p.jsonl", 6)
    assert_witnesses_hold(model.eval(), searcher.sweep(pairs, out=tmp_path / "run").results())
    with model.disable_adapter(), pytest.raises(InputError, match="model was"):
        searcher.sweep(pairs, out=tmp_path / "run")
    model.add_adapter("other", model.peft_config["default"])
    assert searcher.sweep(pairs, out=tmp_path / "run").status()["ended"] == "done"
    model.set_adapter("other")
    with pytest.raises(InputError, match="model was"):
        searcher.sweep(pairs, out=tmp_path / "run")
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="not plain LoRA"):
        Searcher(peft.get_peft_model(tiny_model(), prompted), tiny_tokenizer())


def test_a_hook_or_another_chat_template_makes_another_run(tmp_path):
    model, tokenizer = tiny_model(), copy.deepcopy(tiny_tokenizer())
    searcher = Searcher(model, tokenizer, budget=200)
    plain = searcher.sweep(PAIRS, out=tmp_path)
    with model.transformer.ln_f.register_forward_hook(lambda _, __, output: 2 * output):
        with pytest.raises(InputError, match="other hooks"):
            searcher.sweep(PAIRS, out=tmp_path)
        assert "hooks" in "".join(list_differences(name_subjects([plain, searcher.sweep(PAIRS)])))
    runs, chat = [], {"prompt": {"placement": "chat_user"}, "goal": {"avoid": True}}
    for lead in ("Q", "Question"):
        tokenizer.chat_template = f"{lead}\n{{{{ messages[0].content }}}}\nA\n"
        assert tokenizer.decode(searcher.reach("a", "b", **chat).input_ids).startswith(f"{lead}\n")
        runs.append(searcher.sweep([("a", "b")], **chat))
    assert "template" in "".join(list_differences(name_subjects(runs)))


def test_a_run_that_goes_on_names_the_later_libraries_too(searcher, tmp_path, monkeypatch):
    first = searcher.sweep(PAIRS, out=tmp_path, budget=200).manifest["libraries"]["torch"]
    monkeypatch.setattr("sweeper.store.manifest._find_library_versions", lambda: {"torch": "9"})
    for budget, versions in ((200, first), (3000, f"{first}, then 9")):
        assert (
            searcher.sweep(PAIRS, out=tmp_path, budget=budget).manifest["libraries"]["torch"]
            == versions
        )


def test_a_calls_settings_add_to_the_searchers_own(tiny):
    model = load(tiny)
    searcher = Searcher(model, tiny_tokenizer(), prompt={"allow": list(range(100, 200))})
    outcome = searcher.reach([5, 6], own_token(model, [5, 6, 150]), prompt={"placement": "after"})
    assert (
        outcome.k
        and outcome.input_ids[:2] == [5, 6]
        and set(outcome.prompt_ids) <= {*range(100, 200)}
    )
    assert generates(model, outcome.input_ids, outcome.y_ids)
    run = searcher.sweep([("a b", [" a", " the"])], goal={"avoid": True})
    assert run.results().select("y_any", "status").row(0) == ([" a", " the"], "reached")
    alone = searcher.sweep([" a b"], prompt={"placement": "alone"}, budget=300, controls=1)
    assert alone.results().select("x0", "y").row(0) == ("", " a b")


@pytest.mark.usefixtures("blank_figures")
def test_the_command_line_resumes_only_with_the_weights_that_were_in_memory(
    tiny, tmp_path, cli, monkeypatch
):
    model, out = load(tiny), tmp_path / "run"
    model.transformer.ln_f.bias.data[0] += 0.5
    pairs = pl.read_ndjson(write_pairs(tmp_path / "p.jsonl", 6))
    finish, searcher = ClimbStage.finish, Searcher(model, tiny_tokenizer(), budget=2000)

    def interrupted(sweep, key, value):
        if sweep.remaining == 3:
            raise KeyboardInterrupt
        finish(sweep, key, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ClimbStage, "finish", interrupted)
        searcher.sweep(pairs, out=out)
    assert open_run(out).status()["pending"] == 3 and all(
        w.requires_grad for w in model.parameters()
    )
    refused = cli("run", out)
    assert refused.code == 2 and "save_pretrained" in refused.err
    refused = cli("verify", out)
    assert refused.code == 2 and "is not the model that" in refused.err
    assert cli("verify", out, "--model", tiny).code == 2
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "saved")
    assert cli("run", out, "--model", tmp_path / "saved").code == 0
    checked = cli("verify", out)
    assert checked.out.startswith("0 of")
    whole = searcher.sweep(pairs).results()["k", "prompt_ids"]
    assert open_run(out).results()["k", "prompt_ids"].equals(whole)
    assert searcher.sweep(pairs, out=out).status()["ended"] == "done"


def test_a_run_shows_itself_and_a_temporary_one_goes_with_its_object(searcher, tiny):
    state = [*tiny_tokenizer().encode("<script>$x$")]
    targets = [own_token(load(tiny), [token, *state]) for token in range(9)]
    run = searcher.sweep([(state, target) for target in targets], progress=False)
    html, folder = run._repr_html_(), Path(run.location)
    assert "9 of 9 pairs" in html and "&lt;script&gt;" in html and "<script>" not in html
    figure = run.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert list(figure.axes[0].lines[0].get_ydata()) == run.curve()["epsilon"].to_list()
    assert folder.exists()
    del run
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda _: Searcher(tiny_model()), "needs its tokenizer"),
        (
            lambda _: Searcher(torch.inference_mode()(tiny_model)(), tiny_tokenizer()),
            "inference_mode",
        ),
        (lambda _: Searcher(None), "not NoneType"),
        (lambda _: Searcher("a/name", tiny_tokenizer()), "goes with a loaded model"),
        (lambda _: Searcher(tiny_model().transformer, tiny_tokenizer()), "no output layer"),
        (lambda _: Searcher(tiny_model().double(), tiny_tokenizer()), "is in float64"),
        (lambda _: Searcher(tiny_model(), tiny_tokenizer(), dtype="float16"), "is loaded"),
        (
            lambda _: sweeper.reach(tiny_model(), "a", " b", tokenizer=tiny_tokenizer(), budgt=5),
            "'budget'",
        ),
        (lambda s: s.reach(None, " a"), "x0 should be text"),
        (lambda s: s.reach("a", 5), "y should be text"),
        (lambda s: s.reach("a", [1.5]), "y should be text"),
        (lambda s: s.reach("a", []), "is empty"),
        (lambda s: s.reach("a", [" a", " b"], y_weights=3), "y_weights should be"),
        (lambda s: s.reach("a", " b", model="other"), "has one model"),
        (lambda s: s.sweep(5), "a list or a table"),
        (lambda s: s.sweep([]), "has no rows"),
        (lambda s: s.sweep(("a", " b")), "single pair"),
        (lambda s: s.sweep([("a", " b"), ("a",)]), "Pair 2"),
        (lambda s: s.sweep([("a", " b"), ("a", "")]), "row 2: the target y is empty"),
        (lambda s: s.sweep({"x0": "a", "y": " b"}), "single pair"),
        (lambda s: s.sweep([{"prompt": "a", "completion": " b"}]), "columns x0 and y"),
        (lambda s: s.sweep(PAIRS, out=5), "'out'"),
        (lambda s: s.sweep(os.devnull + ".csv"), "null.csv"),
    ],
)
def test_a_wrong_argument_is_an_input_error_that_names_it(searcher, wrong, cause):
    with pytest.raises(InputError, match=cause):
        wrong(searcher)
