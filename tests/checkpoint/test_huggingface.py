"""Models of transformers and PEFT, on their way in and on their way out. The real libraries judge both."""

import importlib
import json
import types

import pytest
import safetensors.torch
import torch
from torch import nn

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.huggingface.describing import Describer
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.tools.export import export
from harness.errors import InputError
from harness.service.shipping import exporting
from tests.support.restoring import restore

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 1}
ARCHITECTURES = {
    "ViTForImageClassification": SIZES | {"image_size": 4, "patch_size": 2},
    "MixtralForCausalLM": SIZES | WORDS | {"num_key_value_heads": 2, "num_local_experts": 12},
    "GPTNeoXForCausalLM": SIZES | WORDS | {"rotary_pct": 1},
    "GPT2LMHeadModel": WORDS | {"n_embd": 8, "n_layer": 1, "n_head": 2},
}
GPT2 = "GPT2LMHeadModel"
each_architecture = pytest.mark.parametrize("kind", ARCHITECTURES)


def class_of(kind):
    return getattr(importlib.import_module("transformers"), kind)


def shaken(model):
    """Move all that is trained far from where any initialization puts it."""
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter))
    return model.eval()


def built(kind):
    return shaken(class_of(kind)(class_of(kind).config_class(**ARCHITECTURES[kind])))


def logits(model):
    is_for_images = "ViT" in type(model).__name__
    inputs = torch.linspace(0, 1, 48).view(1, 3, 4, 4) if is_for_images else torch.arange(12).view(2, 6)
    return model.eval()(inputs).logits


@pytest.fixture
def base(tmp_path):
    built(GPT2).save_pretrained(tmp_path / "base")
    return lambda: class_of(GPT2).from_pretrained(tmp_path / "base")


def adapted(model, **settings):
    peft = importlib.import_module("peft")
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "fan_in_fan_out": True} | settings))


def exported(folder, *models, name=None):
    """Export the models as if a trial had saved them."""
    by_part = {f"models/{index}": model for index, model in enumerate(models)}
    saved = SavedState(
        folder / "saved", "trial-harness", parts={k: ModelWeights(m).capture() for k, m in by_part.items()}
    )
    saved.manifest = types.SimpleNamespace(pretrained=Describer().describe(by_part, [], is_last=True), trial=None)
    export(saved, folder / "out", "huggingface", trust_pickle=False, model=name)
    return folder / "out", saved.notes


@each_architecture
def test_a_saved_model_comes_in_under_the_names_of_the_live_one(tmp_path, kind):
    (saver := built(kind)).save_pretrained(tmp_path)
    holder = nn.ModuleDict({"net": built(kind)})
    report = restore(tmp_path, holder)
    assert torch.equal(logits(holder.net), logits(saver))
    assert any("is converted" in note for note in report.adapted) == (kind != GPT2)


def test_experts_of_another_size_are_listed_as_a_mismatch(tmp_path):
    built("MixtralForCausalLM").save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["model.layers.0.block_sparse_moe.experts.3.w1.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"missing +models/0/model\.layers\.0\.mlp\.experts\.gate_up_proj"):
        restore(tmp_path, built("MixtralForCausalLM"))


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"modules_to_save": ["ln_f"]}], ids=str)
def test_an_adapter_comes_in_and_goes_out_as_peft_has_it(tmp_path, base, settings):
    (saver := shaken(adapted(base(), **settings))).save_pretrained(tmp_path / "adapter")
    model = adapted(base(), **settings)
    restore(tmp_path / "adapter", nn.ModuleDict({"net": model}))
    assert torch.equal(logits(model), logits(saver))
    assert not torch.equal(logits(model), logits(base()))
    out, _ = exported(tmp_path, torch.compile(model))
    ours, theirs = (
        safetensors.torch.load_file(each / "adapter_model.safetensors") for each in (out, tmp_path / "adapter")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert torch.equal(logits(type(model).from_pretrained(base(), out)), logits(saver))


def test_an_adapter_that_does_not_fit_is_refused_and_one_that_scales_otherwise_is_noted(tmp_path, base):
    adapted(base()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=r"missing +models/0/\S*c_fc\.lora_A"):
        restore(tmp_path / "adapter", adapted(base(), target_modules=["c_attn", "c_fc"]))
    report = restore(tmp_path / "adapter", adapted(base(), lora_alpha=32))
    assert "The adapter's lora_alpha was 8 and is now 32." in report.adapted


@each_architecture
def test_an_export_loads_to_the_same_logits(tmp_path, kind):
    out, _ = exported(tmp_path, model := built(kind))
    again, found = class_of(kind).from_pretrained(out, output_loading_info=True)
    assert not any(found.values())
    assert torch.equal(logits(again), logits(model))
    assert json.loads((out / "config.json").read_text())["architectures"] == [kind]


def test_an_adapter_keeps_a_weight_that_was_trained_for_a_while(base):
    model, describer = adapted(base()), Describer()

    def has_the_norm(optimizers=(), describer=describer):
        (entry,) = describer.describe({"models/0": model}, optimizers, is_last=False)
        return any("ln_f" in name for name in entry.names)

    assert not has_the_norm()
    optimizer = torch.optim.Adam(model.transformer.ln_f.requires_grad_(True).parameters())
    assert has_the_norm()
    logits(model).sum().backward()
    optimizer.step()
    model.transformer.ln_f.requires_grad_(False)
    assert has_the_norm()
    assert has_the_norm([optimizer], Describer())


def test_adapters_that_scale_otherwise_are_not_averaged(tmp_path, base):
    for alpha in (8, 32):
        adapted(base(), lora_alpha=alpha).save_pretrained(tmp_path / str(alpha))
    with pytest.raises(InputError, match=r"lora_alpha is 8 in \S+ and 32 in"):
        exporting.average([str(tmp_path / "8"), str(tmp_path / "32")], str(tmp_path / "mean"), "huggingface")


def test_only_the_librarys_own_files_are_published(tmp_path):
    built(GPT2).save_pretrained(folder := tmp_path / "saved")
    (folder / "token.json").write_text("{}")
    exporting.export(str(folder), str(out := tmp_path / "out"), "huggingface")
    assert sorted(each.name for each in out.iterdir()) == ["config.json", "generation_config.json", "model.safetensors"]
    (folder / "config.json").write_text('{"lr": 1}')
    with pytest.raises(InputError, match="has no config of a transformers or PEFT model"):
        exporting.export(str(folder), str(tmp_path / "other"), "huggingface")


def test_an_exported_adapter_has_whatever_else_differs_from_its_base(tmp_path, base):
    def grown():
        (model := base()).resize_token_embeddings(24, mean_resizing=False)
        return model

    model = adapted(grown())
    model.transformer.ln_f.requires_grad_(True)
    out, _ = exported(tmp_path, shaken(model))
    assert torch.equal(logits(type(model).from_pretrained(grown(), out)), logits(model))


def test_the_trained_model_is_exported_unless_another_is_named(tmp_path):
    teacher, student = built(GPT2).requires_grad_(False), nn.ModuleDict({"body": built(GPT2), "head": nn.Linear(2, 2)})
    out, notes = exported(tmp_path, teacher, student)
    assert torch.equal(logits(class_of(GPT2).from_pretrained(out)), logits(student.body))
    assert "models/1/head.weight" in notes[0]
    out, _ = exported(out, teacher, student, name="models/0")
    assert torch.equal(logits(class_of(GPT2).from_pretrained(out)), logits(teacher))
    with pytest.raises(CheckpointError, match=r"several models\. Choose with --model from models/0, models/1/body"):
        exported(out, built(GPT2), student)
    assert not list(out.glob("*.partial"))


def test_an_average_of_a_trainers_folders_keeps_what_goes_with_the_weights_and_nothing_else(tmp_path):
    models, folders = [built(GPT2), built(GPT2)], [tmp_path / "a", tmp_path / "b"]
    for model, folder in zip(models, folders, strict=True):
        model.save_pretrained(folder)
        for name in ("tokenizer.json", "notes.txt"):
            (folder / name).write_text("{}")
    exporting.average(list(map(str, folders)), str(out := tmp_path / "out"), "huggingface")
    files = sorted(file.name for file in out.iterdir())
    assert files == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    one, other, mean = (each.lm_head.weight for each in (*models, class_of(GPT2).from_pretrained(out)))
    assert torch.equal(mean, (one + other) / 2)
