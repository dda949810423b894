"""A pipeline is saved whole or not at all, and opens as it was saved."""

import itertools
import shutil

import diffusers
import pytest
import torch
from denoisers import DENOISERS, flux_pipeline, random_lora

import float8
from float8.checkpoint.io import atomic
from float8.cli import main

NO_TOKENIZERS = {"tokenizer": None, "tokenizer_2": None}
MODELS = ("transformer", "text_encoder", "text_encoder_2", "vae")


def fp8_pipeline():
    float8.quantize_(pipeline := flux_pipeline())
    return pipeline


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def first_weights(pipeline):
    return [(next(getattr(pipeline, name).parameters()) + 0).flatten()[:4].tolist() for name in MODELS]


@pytest.mark.parametrize("route", ["save", "command"])
def test_a_save_that_fails_late_changes_nothing(route, tmp_path, monkeypatch):
    float8.save(fp8_pipeline(), out := tmp_path / "out")
    flux_pipeline().save_pretrained(tmp_path / "dense")
    before = contents(out)

    def fail(*args, **kwargs):
        raise OSError("the disk is full")

    monkeypatch.setattr(shutil, "copyfile", fail)
    monkeypatch.setattr(diffusers.AutoencoderKL, "save_pretrained", fail)
    if route == "save":
        with pytest.raises(OSError, match="full"):
            float8.save(fp8_pipeline(), out)
    else:
        assert main(["quantize", str(tmp_path / "dense"), str(out)]) == 1
    assert contents(out) == before


@pytest.mark.parametrize("files_moved", [0, 8])
def test_a_save_that_stops_while_its_files_move_gives_the_new_pipeline(files_moved, tmp_path, monkeypatch):
    float8.save(fp8_pipeline(), tmp_path)
    new, steps, replace = fp8_pipeline(), itertools.count(), atomic._replace

    def stop_or_replace(source, target):
        if ".float8-partial" not in str(target) and next(steps) == files_moved:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic, "_replace", stop_or_replace)
        float8.save(new, tmp_path)
    assert not (tmp_path / "model_index.json").exists()  # so diffusers opens no mixture
    assert first_weights(float8.from_pretrained(tmp_path, **NO_TOKENIZERS)) == first_weights(new)
    assert main(["convert", str(tmp_path), str(tmp_path)]) == 0
    assert not list(tmp_path.rglob(".*"))
    assert first_weights(diffusers.DiffusionPipeline.from_pretrained(tmp_path, **NO_TOKENIZERS)) == first_weights(new)


def test_the_command_line_copies_only_the_pipelines_files(tmp_path):
    flux_pipeline().save_pretrained(dense := tmp_path / "dense")
    (dense / "LICENSE").write_text("terms")
    (dense / "vae/diffusion_pytorch_model-00001-of-00001.fp16.safetensors").touch()
    own = contents(dense)
    for name in ("keys.json", "vae/train.py", "vae/optimizer.bin", "transformer/data.txt"):
        (dense / name).write_text("secret")
    assert main(["quantize", str(dense), str(tmp_path / "out")]) == 0
    assert contents(tmp_path / "out").keys() == own.keys()
    before = contents(dense)
    assert main(["quantize", str(dense), str(dense)]) == 1
    assert contents(dense) == before


def test_a_pipeline_and_a_model_do_not_share_a_folder(tmp_path):
    float8.save(pipeline := fp8_pipeline(), tmp_path)
    with pytest.raises(ValueError, match=r"another kind of model's model_index\.json"):
        float8.save(pipeline.text_encoder_2, tmp_path)
    with pytest.raises(ValueError, match="holds one model's"):
        float8.save(pipeline, tmp_path / "vae")


def test_unmerged_adapters_are_refused(tmp_path):
    (pipeline := fp8_pipeline()).load_lora_weights(random_lora(pipeline.transformer, "transformer."))
    for save in (lambda: float8.save(pipeline, tmp_path), lambda: pipeline.transformer.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=r"has adapters in it.*fuse_lora"):
            save()
        assert not list(tmp_path.rglob("*.safetensors"))


def test_each_model_opens_in_the_dtype_that_it_ran_in(tmp_path):
    (pipeline := fp8_pipeline().to(torch.bfloat16)).vae.float()
    float8.save(pipeline, tmp_path)
    for dtype, of_vae in ((None, torch.float32), (torch.bfloat16, torch.bfloat16)):
        loaded = float8.from_pretrained(tmp_path, dtype=dtype, **NO_TOKENIZERS)
        assert [getattr(loaded, name).dtype for name in MODELS] == [torch.bfloat16] * 3 + [of_vae]


@pytest.mark.parametrize(("family", "dtype"), [("wan", torch.float32), ("flux", torch.bfloat16)])
def test_a_published_float32_vae_stays_only_where_the_pipeline_casts_for_it(family, dtype, tmp_path):
    pipeline, absent = flux_pipeline(), NO_TOKENIZERS
    if family == "wan":
        vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
        pipeline = diffusers.WanPipeline(None, None, vae, pipeline.scheduler, DENOISERS["wan"]())
        absent = {"tokenizer": None, "text_encoder": None}
    pipeline.transformer.bfloat16()
    pipeline.save_pretrained(tmp_path / "dense")
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "out")]) == 0
    loaded = float8.from_pretrained(tmp_path / "out", **absent)
    assert (loaded.transformer.dtype, loaded.vae.dtype) == (torch.bfloat16, dtype)
