"""Names on the hub. Most of these tests need only a cache, which they fill themselves."""

import functools

import pytest
import torch
from architectures import transformers
from checkpoint_support import assert_same_state, contents, on_meta, tiny
from denoisers import flux_pipeline

import float8
from float8.checkpoint.folder.side_files import write_files
from float8.cli import main

NAME, COMMITS = "someone/model", {"main": "a" * 40, "old": "b" * 40}


def add_revision(cache, revision, subfolder=""):
    root = cache / "models--someone--model"
    (model := tiny("llama")).save_pretrained(folder := root / "snapshots" / COMMITS[revision] / subfolder)
    (folder / "tokenizer.json").write_text(revision)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / revision).write_text(COMMITS[revision])
    return model


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "default"


@pytest.mark.parametrize("subfolder", [None, "text/encoder"])
def test_every_loader_takes_the_options(subfolder, tmp_path):
    add_revision(tmp_path, "main", subfolder or "")
    wanted = add_revision(tmp_path, "old", subfolder or "")
    options = {"revision": "old", "cache_dir": tmp_path, "local_files_only": True, "subfolder": subfolder}
    float8.load_(filled := tiny("llama"), NAME, **options)
    loaded = float8.from_pretrained(NAME, **options)
    for state in (float8.load(NAME, **options), filled.state_dict(), loaded.state_dict()):
        assert_same_state(state, wanted.state_dict())
    with pytest.raises(FileNotFoundError, match="the hub did not supply it"):
        float8.load(NAME, **options | {"revision": "absent"})


def test_the_token_reaches_the_hub(tmp_path, monkeypatch):
    import huggingface_hub

    add_revision(tmp_path, "main")
    calls, download = [], functools.partial(huggingface_hub.snapshot_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: calls.append(k) or download(*a, **k))
    float8.load(NAME, token="secret", cache_dir=tmp_path, local_files_only=True)
    assert {each["token"] for each in calls} == {"secret"}


def test_the_command_line_takes_a_revision(default_cache, tmp_path):
    add_revision(default_cache, "main")
    float8.quantize_(wanted := add_revision(default_cache, "old"))
    assert main(["quantize", NAME, str(tmp_path / "out"), "--revision", "old"]) == 0
    assert_same_state(float8.load(tmp_path / "out"), wanted.state_dict())
    assert main(["inspect", NAME, "--revision", "absent"]) == 1


@pytest.mark.parametrize("index", ["model_index.json", "modular_model_index.json"])
def test_a_pipeline_by_its_name(index, default_cache, tmp_path):
    root = default_cache / "models--someone--model"
    flux_pipeline().save_pretrained(snapshot := root / "snapshots" / COMMITS["main"])
    (snapshot / "model_index.json").rename(snapshot / index)
    write_files(root, {"refs/main": COMMITS["main"].encode()})
    assert main(["quantize", NAME, str(tmp_path / "out")]) == 0
    assert contents(tmp_path / "out").keys() == contents(snapshot).keys()


def test_options_with_a_local_folder(tmp_path):
    float8.save(model := tiny("llama"), tmp_path / "inner")
    float8.load_(loaded := on_meta(tmp_path / "inner"), tmp_path, subfolder="inner", revision="main")
    assert_same_state(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="has no revision='v2'"):
        float8.load(tmp_path, subfolder="inner", revision="v2")
    with pytest.raises(ValueError, match="is not variant='fp16'"):
        float8.from_pretrained(tmp_path / "inner" / "model.safetensors", variant="fp16")


@pytest.mark.parametrize("route", ["float8", "Float8Config"])
def test_save_finds_the_tokenizer_of_that_revision_in_that_cache(route, default_cache, tmp_path):
    add_revision(default_cache, "main")
    for revision in COMMITS:
        add_revision(tmp_path / "own", revision)
    load = float8.from_pretrained if route == "float8" else transformers.AutoModelForCausalLM.from_pretrained
    model = load(NAME, revision="old", cache_dir=tmp_path / "own", quantization_config=float8.Float8Config())
    float8.save(model, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "old"


def test_a_dense_model_from_transformers_has_only_its_name(default_cache, tmp_path):
    add_revision(tmp_path / "own", "old")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, revision="old", cache_dir=tmp_path / "own")
    with pytest.warns(UserWarning, match=r"cannot be found\. Save its tokenizer"):
        float8.save(model, tmp_path / "out")  # Its user may be about to.
    assert_same_state(float8.load(tmp_path / "out"), model.state_dict())
    add_revision(default_cache, "old")
    float8.save(model, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "old"


@pytest.mark.parametrize("revision", COMMITS)
def test_the_weights_tell_which_cached_revision_a_model_is(revision, default_cache, tmp_path):
    for each in COMMITS:
        add_revision(default_cache, each)
    float8.quantize_(model := transformers.AutoModelForCausalLM.from_pretrained(NAME, revision=revision))
    float8.save(model, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == revision


def test_a_save_spares_the_cache_that_the_model_came_from(default_cache):
    add_revision(default_cache, "main")
    float8.quantize_(model := transformers.AutoModelForCausalLM.from_pretrained(NAME))
    with pytest.raises(ValueError, match="overwrite_source=True"):
        float8.save(model, next(default_cache.glob("*/snapshots/*")))


@pytest.mark.hub
def test_what_transformers_has_cached_opens_offline(tmp_path):
    import huggingface_hub

    name = "sentence-transformers/all-MiniLM-L6-v2"
    wanted = transformers.AutoModel.from_pretrained(name, cache_dir=tmp_path)
    huggingface_hub.snapshot_download(name, cache_dir=tmp_path, allow_patterns="config.json")  # it notes what it lacks
    model = float8.from_pretrained(name, cache_dir=tmp_path, local_files_only=True)
    assert all(map(torch.equal, model.parameters(), wanted.parameters()))
