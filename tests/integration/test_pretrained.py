"""Adapters, models that are not causal, and generation settings."""

import importlib.util
import json
import shutil

import pytest
import torch
import transformers

from sweeper import InputError, Job, reach
from sweeper.model import decoding
from sweeper.model.pretrained import inspect_model, load_model
from sweeper.model.source import ModelSource
from sweeper.planning.resolved_job import resolve_job
from sweeper.planning.resume import make_identity
from tests.support import models

STATE, TARGET = [40, 41, 42], [77]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}


def adapted(base, folder, seed=0, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(init_lora_weights=False, **{"target_modules": "all-linear", **options})
    model = models.load(base)
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    return model.eval()


def base_loss(model):
    return -model(torch.tensor([STATE])).logits[0, -1].log_softmax(0)[TARGET[0]].item()


@pytest.fixture
def base(tmp_path):
    return models.save_tiny(tmp_path / "base", "llama")


@pytest.mark.parametrize(
    ("beside", "options"),
    [(False, {}), (True, {}), (False, {"target_modules": ["embed_tokens", "lm_head", "o_proj"]})],
    ids=["alone", "beside its base", "on both tables"],
)
def test_an_adapter_is_applied_once(base, tmp_path, beside, options):
    model = adapted(base, folder := tmp_path / "adapter", **options)
    if beside:
        shutil.copytree(base, folder, dirs_exist_ok=True)
    assert abs(base_loss(model) - base_loss(models.load(base))) > 0.01
    loss = reach(str(folder), STATE, TARGET, budget=3).base_loss
    assert loss == pytest.approx(base_loss(model), abs=1e-4)
    second = model(torch.tensor([STATE])).logits[0, -1].topk(2).indices[1:].tolist()
    outcome = reach(str(folder), STATE, second)
    assert models.generates(model.get_base_model(), outcome.prompt_ids + STATE, second)


NEW_TOKENS = ["<tool>", "<done>"]
NEW_IDS = [models.TOKENS, models.TOKENS + 1]


def with_new_tokens(folder, tied, rows, options, **saving):
    """Saves a base, and an adapter that was trained with its embeddings resized."""
    peft = pytest.importorskip("peft")
    base = models.save_tiny(folder / "base", "llama", tie_word_embeddings=tied)
    model, tokenizer = models.load(base), transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(NEW_TOKENS[: max(0, rows - models.TOKENS)])
    model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(init_lora_weights=False, **{"target_modules": ["q_proj"], **options})
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter", **saving)
    tokenizer.save_pretrained(folder / "adapter")
    return model, str(folder / "adapter")


ONLY_NEW = {"trainable_token_indices": NEW_IDS}
NO_TABLES = {"save_embedding_layers": False}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "more", "options", "saving"),
    [
        (False, 2, {}, {}),
        (True, 20, {}, {"safe_serialization": False}),
        (False, -4, {}, {}),
        (False, 2, {"modules_to_save": ["embed_tokens", "lm_head"]}, NO_TABLES),
        (False, 2, {"target_modules": ["embed_tokens", "lm_head"]}, {}),
        (True, 2, ONLY_NEW, NO_TABLES),
        (False, 2, ONLY_NEW, {}),
        (
            False,
            2,
            {"trainable_token_indices": {"embed_tokens": NEW_IDS, "lm_head": NEW_IDS}},
            NO_TABLES,
        ),
    ],
    ids=[
        "saved",
        "padded",
        "cut",
        "trained whole",
        "targeted",
        "only new",
        "new and saved",
        "new in both",
    ],
)
def test_an_adapter_with_resized_embeddings_is_what_peft_trained(
    tmp_path, tied, more, options, saving
):
    model, folder = with_new_tokens(tmp_path, tied, models.TOKENS + more, options, **saving)
    facts = inspect_model(ModelSource(folder))
    assert facts.shape.embedding_rows == models.TOKENS + more
    state, target = ([*STATE, NEW_IDS[0]], NEW_IDS[1:]) if more > 0 else (STATE, TARGET)
    logits = model(torch.tensor([state])).logits
    torch.testing.assert_close(
        load_model(facts.source, "float32")(torch.tensor([state])).logits, logits
    )
    result = reach(folder, state, NEW_TOKENS[1] if more > 0 else target, budget=10)
    assert result.base_loss == pytest.approx(
        -logits[0, -1].log_softmax(0)[target[0]].item(), abs=1e-4
    )
    second = logits[0, -1].topk(2).indices[1:].tolist()
    assert models.generates(
        model.get_base_model(), reach(folder, state, second).prompt_ids + state, second
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {}),
        (False, ONLY_NEW),
        (True, {"trainable_token_indices": NEW_IDS[1:]}),
        (True, {"modules_to_save": ["embed_tokens"]}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
    ids=["none", "no output rows", "one of two", "a copy that is not tied", "only their updates"],
)
def test_new_rows_that_are_in_no_file_are_refused(tmp_path, tied, options):
    _, folder = with_new_tokens(tmp_path, tied, models.TOKENS + 2, options, **NO_TABLES)
    with pytest.raises(InputError, match=r"lack their rows.*save_embedding_layers=True"):
        reach(folder, STATE, TARGET)


def test_the_adapter_and_its_base_both_belong_to_the_identity(base, tmp_path):
    def identity():
        return make_identity(resolve_job(Job(model=str(tmp_path / "adapter"))), None)["model"]

    adapted(base, tmp_path / "adapter")
    seen = [identity(), identity()]
    adapted(base, tmp_path / "adapter", seed=1)
    seen.append(identity())
    adapted(base, tmp_path / "adapter", seed=1, lora_alpha=99)
    seen.append(identity())
    models.save_tiny(tmp_path / "base", "llama", rms_norm_eps=0.1)
    assert seen[0] == seen[1]
    assert len({*seen, identity()}) == 4


def test_an_adapter_that_cannot_be_applied_is_refused(base, tmp_path, monkeypatch):
    adapted(base, folder := tmp_path / "adapter", target_modules=["q_proj"])
    config = json.loads((folder / "adapter_config.json").read_text())
    shutil.copy(f"{base}/config.json", folder)  # with no weights beside it, this is no base
    with pytest.raises(InputError, match="runs on the torch engine"):
        reach(str(folder), STATE, TARGET, engine="vllm")
    for change, message in [
        ({"peft_type": "PREFIX_TUNING"}, "not plain LoRA"),
        ({"task_type": "SEQ_CLS"}, "not a causal language model"),
        ({"base_model_name_or_path": "/no/such/base"}, "names the base model '/no/such/base'"),
        ({"base_model_name_or_path": None}, "names the base model None"),
        ({"target_modules": ["q_proj", "v_proj"]}, "missing adapter keys"),
    ]:
        (folder / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=message):
            reach(str(folder), STATE, TARGET)
    shutil.copytree(base, folder, dirs_exist_ok=True)
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *p: None if n == "peft" else find(n, *p)
    )
    with pytest.raises(InputError, match="needs peft"):
        reach(str(folder), STATE, TARGET)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("BertForMaskedLM", SMALL),
        ("BertModel", SMALL),
        ("BertLMHeadModel", SMALL),
        ("RobertaForCausalLM", SMALL),
        ("DistilBertModel", SMALL),
        ("BartForConditionalGeneration", {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}),
        ("T5ForConditionalGeneration", {"d_model": 16, "num_layers": 1, "vocab_size": 300}),
        ("XLNetLMHeadModel", {"d_model": 32, "n_layer": 1, "vocab_size": 300}),
        ("GPT2ForSequenceClassification", SMALL),
        ("LlamaModel", {**SMALL, "intermediate_size": 32}),
    ],
)
def test_a_model_that_is_not_causal_is_refused_as_that(tmp_path, name, sizes):
    kind = getattr(transformers, name)
    kind(kind.config_class(**sizes)).save_pretrained(tmp_path)
    models.tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a causal language model"):
        reach(str(tmp_path), STATE, TARGET)


@pytest.mark.parametrize("is_decoder", [True, False])
def test_attention_both_ways_is_found_in_the_weights_too(tmp_path, is_decoder):
    config = transformers.BertConfig(**SMALL, is_decoder=is_decoder)
    transformers.BertLMHeadModel(config).save_pretrained(tmp_path)
    if is_decoder:
        decoding.check_configuration(ModelSource(str(tmp_path)), config)
        assert load_model(ModelSource(str(tmp_path)), "float32").config.is_decoder
    else:
        with pytest.raises(InputError, match="attends both ways"):
            load_model(ModelSource(str(tmp_path)), "float32")


def test_the_warning_about_generation_settings_says_how_to_turn_them_off(base, tmp_path, warnings):
    reach(base, STATE, TARGET)
    assert not warnings()
    generation = {"repetition_penalty": 50.0, "suppress_tokens": TARGET, "top_k": 5, "num_beams": 1}
    (tmp_path / "base" / "generation_config.json").write_text(json.dumps(generation))
    outcome, model = reach(base, STATE, TARGET), models.load(base)
    (warning,) = warnings()
    assert "have repetition_penalty=50.0, suppress_tokens=[77], so" in warning
    assert "pass repetition_penalty=1.0, suppress_tokens=None to generate" in warning
    ids = torch.tensor([outcome.prompt_ids + STATE])
    for options, holds in (
        ({}, False),
        ({"repetition_penalty": 1.0, "suppress_tokens": None}, True),
    ):
        said = model.generate(ids, max_new_tokens=1, **options)[0, -1:].tolist()
        assert (said == TARGET) == holds
