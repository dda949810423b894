"""Which of the files beside a model are copied by a save, and which of the folder's own stay."""

import json
import shutil

import pytest
from architectures import transformers
from checkpoint_support import contents, edit_json, tiny

import float8
from float8.checkpoint.folder.side_files import write_files
from float8.cli import main

WRITTEN = {"config.json", "generation_config.json", "model.safetensors"}
PRIVATE = ("service_account.json", "train_data.txt", "train.py", "notes.md", "modeling_old.py", "1_runs/log.txt")
PRIVATE += ("my_tokenizer/vocab.txt",)
every_route = pytest.mark.parametrize("route", ["save", "command"])


def source(folder, files, kind="llama"):
    tiny(kind).save_pretrained(folder)
    write_files(folder, {name: text.encode() for name, text in files.items()})
    return folder


def export(route, folder, out):
    if route == "command":
        assert main(["quantize", str(folder), str(out)]) == 0
    else:
        float8.quantize_(model := transformers.AutoModelForCausalLM.from_pretrained(folder))
        float8.save(model, out)
    return {name: data.decode() for name, data in contents(out).items() if name not in WRITTEN}


@every_route
def test_only_the_models_files_are_copied(route, tmp_path):
    own = dict.fromkeys(["tokenizer.json", "merges.txt", "preprocessor_config.json", "LICENSE.txt", "README.md"], "{}")
    own |= {"additional_chat_templates/tools.jinja": "", "layers.py": "from . import ops", "ops.py": ""}
    own |= {"net.py": "from .layers import Block", "modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"}  # fmt: skip
    own |= dict.fromkeys(["qformer_tokenizer/vocab.txt", "guider_config.json", "spk_dict.pt"], "{}")
    folder = source(
        tmp_path / "run",
        own | dict.fromkeys([*PRIVATE, "1_Pooling/keys.json", "qformer_tokenizer/keys.json"], "secret"),
    )
    edit_json(folder / "config.json", lambda config: config.update(auto_map={"AutoModelForMaskedLM": "net.Net"}))
    assert export(route, folder, tmp_path / "out") == own


@every_route
def test_no_path_of_this_machine_is_written(route, tmp_path):
    fields = {"name_or_path": str(tmp_path), "tokenizer_file": str(tmp_path / "tokenizer.json"), "eos_token": "/"}
    folder = source(tmp_path / "run", {"tokenizer_config.json": json.dumps(fields)})
    edit_json(folder / "config.json", lambda config: config.update(_name_or_path=str(tmp_path)))
    assert json.loads(export(route, folder, tmp_path / "out")["tokenizer_config.json"]) == {"eos_token": "/"}
    assert not [name for name, data in contents(tmp_path / "out").items() if tmp_path.name.encode() in data]


def test_a_link_is_followed_only_to_a_models_file(tmp_path):
    write_files(tmp_path, {"diary.txt": b"secret", "a" * 40: b"from the cache"})
    (folder := source(tmp_path / "run", {})).joinpath("tokenizer.json").symlink_to(tmp_path / ("a" * 40))
    (folder / "README.md").symlink_to(tmp_path / "diary.txt")
    assert export("save", folder, tmp_path / "out") == {"tokenizer.json": "from the cache"}
    (folder / "vocab.txt").symlink_to(tmp_path / "diary.txt")
    with pytest.raises(ValueError, match=r"vocab\.txt is a link to .*diary\.txt"):
        export("save", folder, tmp_path / "out")


@every_route
@pytest.mark.parametrize("second", [{"tokenizer.json": "B", "README.md": "B"}, {}])
def test_another_models_files_go_with_its_weights(route, second, tmp_path):
    first = dict.fromkeys(["tokenizer.json", "added_tokens.json", "chat_template.jinja", "LICENSE"], "A")
    export(route, source(tmp_path / "A", first), out := tmp_path / "out")
    (out / "notes.md").write_text("mine")
    assert export(route, source(tmp_path / "B", second), out) == second | {"notes.md": "mine"}


@pytest.mark.parametrize("is_saved_first", [True, False])
def test_the_users_tokenizer_stays_until_another_model_comes(is_saved_first, tmp_path):
    folder, out = source(tmp_path / "A", {"tokenizer.json": "A", "merges.txt": "A"}), tmp_path / "out"
    if not is_saved_first:
        export("save", folder, out)
    write_files(out, {"tokenizer.json": b"with new tokens"})
    for _ in range(2):
        assert export("save", folder, out)["tokenizer.json"] == "with new tokens"
    before = contents(out)
    for files in ({"tokenizer.json": "B"}, {}):
        shutil.rmtree(tmp_path / "B", ignore_errors=True)
        with pytest.raises(ValueError, match=r"tokenizer\.json, which may be another model's"):
            export("save", source(tmp_path / "B", files), out)
    assert contents(out) == before


def test_a_tokenizer_that_another_program_saved_is_not_guessed_at(tmp_path):
    out = source(tmp_path / "out", {"tokenizer.json": "A"}, "gpt2")
    with pytest.raises(ValueError, match="may be another model's"):
        float8.save(tiny("llama"), out)
    with pytest.raises(ValueError, match="may be another model's"):
        export("save", source(tmp_path / "B", {"tokenizer.json": "B"}), out)


@every_route
def test_a_model_without_a_tokenizer_does_not_inherit_anothers(route, tmp_path, capsys):
    export(route, source(tmp_path / "step-1", {}), out := tmp_path / "out")
    write_files(out, {"tokenizer.json": b"A"})
    assert export(route, source(tmp_path / "step-2", {}), out) == {"tokenizer.json": "A"}
    tiny("llama", vocab_size=96).save_pretrained(other := tmp_path / "B")
    assert main(["quantize", str(other), str(out)]) == 1 and "move those files away" in capsys.readouterr().err
    (out / "tokenizer.json").unlink()
    assert export(route, other, out) == {}


@pytest.mark.parametrize(("subfolder", "wanted"), [("", "root"), ("own", "own"), ("bare", "root")])
def test_a_model_from_a_subfolder_gets_its_own_tokenizer(subfolder, wanted, tmp_path):
    run = source(tmp_path / "run", {"tokenizer_config.json": "root"})
    for name in ("another", "own"):
        source(run / name, {"tokenizer_config.json": name})
    source(run / "bare", {})
    float8.save(transformers.AutoModelForCausalLM.from_pretrained(run, subfolder=subfolder), tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer_config.json").read_text() == wanted


def test_json_is_copied_without_its_byte_order_mark(tmp_path):
    folder = source(tmp_path / "run", {"tokenizer.json": "\ufeff{}\r\n"})
    assert export("command", folder, tmp_path / "out") == {"tokenizer.json": "{}\r\n"}
