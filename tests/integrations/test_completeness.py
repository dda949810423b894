"""`from_pretrained` fills every weight, or raises."""

import json

import pytest
import torch
from architectures import build, logits, transformers
from support import assert_equal, weight

import float8

LOADERS = [float8.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained]
UP = "model.layers.0.mlp.up_proj.weight"


def saved(folder, changes, **config):
    """An fp8 Llama, whose checkpoint then loses (None) or gains tensors."""
    float8.Float8Config()  # registers the quantizer
    float8.quantize_(model := build("llama"))
    float8.save(model, folder)
    float8.save({key: value for key, value in (model.state_dict() | changes).items() if value is not None}, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return model


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("key", [UP, "model.norm.weight", "lm_head.weight"])
def test_a_missing_weight_raises(loader, key, tmp_path):
    saved(tmp_path, {key: None})
    with pytest.raises(ValueError, match=f"does not fit a LlamaForCausalLM: it lacks {key}\\. "):
        loader(tmp_path)


def test_a_dense_checkpoint_is_held_to_the_same(tmp_path):
    (model := build("llama")).save_pretrained(tmp_path, state_dict={"lm_head.weight": model.lm_head.weight})
    with pytest.raises(ValueError, match=r"it lacks model\.embed_tokens\.weight, .* and 6 more"):
        float8.from_pretrained(tmp_path)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("key", ["model.layers.0.mlp.side.weight", UP.replace("0", "1"), "tower.0.fc.weight"])
def test_an_fp8_weight_that_nothing_takes_raises(loader, key, tmp_path):
    saved(tmp_path, {key: weight(8, 8)})
    with pytest.raises(ValueError, match=f"no place for the fp8 weights {key}"):
        loader(tmp_path)


@pytest.mark.parametrize("loader", LOADERS)
def test_prediction_layers_are_left_out(loader, tmp_path):
    extra = {UP.replace("0", "1"): weight(8, 8), "mtp.fc.weight": weight(8, 8)}
    model = saved(tmp_path, extra, num_nextn_predict_layers=1)
    assert_equal(logits(loader(tmp_path)), logits(model))


def test_fewer_layers_may_be_asked_for(tmp_path):
    float8.quantize_(model := build("llama", num_hidden_layers=2))
    float8.save(model, tmp_path)
    assert len(float8.from_pretrained(tmp_path, num_hidden_layers=1).model.layers) == 1


def test_another_task_gets_a_new_head_but_no_new_body(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = saved(tmp_path, {"lm_head.weight": weight(100, 64)})
    assert torch.equal(float8.from_pretrained(tmp_path, model_class=auto).get_parameter(UP), model.get_parameter(UP))
    saved(tmp_path, {UP: None})
    with pytest.raises(ValueError, match=f"it lacks {UP}\\. "):
        float8.from_pretrained(tmp_path, model_class=auto)


PERCEIVER = {"num_latents": 4, "d_latents": 32, "d_model": 32, "num_self_attends_per_block": 1}
HGNET = {f"stage_{name}_channels": [16] * 4 for name in ("in", "mid", "out")} | {"stem_channels": [3, 16, 16]}


@pytest.mark.parametrize(
    ("saved_class", "task_class", "sizes"),
    [
        ("T5ForConditionalGeneration", "T5ForQuestionAnswering", {"d_model": 32, "d_ff": 32, "num_layers": 1}),
        ("PerceiverForMaskedLM", "PerceiverForSequenceClassification", PERCEIVER),
        ("HGNetV2Backbone", "HGNetV2ForImageClassification", HGNET | {"hidden_sizes": [16] * 4}),
    ],
)
def test_a_new_head_that_no_prefix_tells_from_the_body(saved_class, task_class, sizes, tmp_path):
    cls, task = getattr(transformers, saved_class), getattr(transformers, task_class)
    float8.quantize_(model := cls(cls.config_class(**sizes)), convolutions=True)
    float8.save(model, tmp_path)
    state, opened = model.state_dict(), float8.from_pretrained(tmp_path, model_class=task).state_dict()
    key = next(key for key, each in state.items() if isinstance(each, float8.Float8Tensor))
    assert torch.equal(opened[key], state[key]) and opened.keys() - state.keys()
    float8.save({name: each for name, each in state.items() if name != key}, tmp_path)
    with pytest.raises(ValueError, match=f"it lacks {key}"):
        float8.from_pretrained(tmp_path, model_class=task)


@pytest.mark.parametrize("wrapper", ["peft", "sequential"])
def test_a_wrappers_folder_opens_only_in_the_wrapper(wrapper, tmp_path):
    import peft

    def wrapped():
        if wrapper == "peft":
            return peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj"]))
        outer = torch.nn.Sequential(build("llama"))
        outer.config = outer[0].config
        return outer

    float8.quantize_(model := wrapped())
    float8.save(model, tmp_path, reader="float8")
    with pytest.raises(ValueError, match=r"it lacks model\.embed_tokens.*a wrapper, build that and use float8\.load_"):
        float8.from_pretrained(tmp_path, model_class=transformers.AutoModelForCausalLM)
    float8.load_(other := wrapped(), tmp_path)
    assert all(map(torch.equal, other.parameters(), model.parameters()))


def test_what_only_training_uses_may_be_absent(tmp_path):
    sizes = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, **sizes)
    state = (model := transformers.Wav2Vec2ForCTC(config)).state_dict()
    del state["wav2vec2.masked_spec_embed"]
    model.save_pretrained(tmp_path, state_dict=dict(state))
    assert_equal(float8.from_pretrained(tmp_path).lm_head.weight.data, state["lm_head.weight"])
