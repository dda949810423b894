"""Other libraries' private names stand in float8/_compat, and the installed releases still have each of them."""

import ast
import functools
import importlib
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

from float8._compat import _torch

PACKAGE = ROOT / "float8"
NAMED_TUPLES = {"_replace", "_asdict", "_make", "_fields"}
# A subclass can only implement these under the names that the library gave them.
IMPLEMENTED = {
    "_is_param": "torch.nn",
    "_process_model_before_weight_loading": "diffusers.quantizers",
    "_process_model_after_weight_loading": "transformers.quantizers",
    "_dequantize": "transformers.quantizers",
}
# Only some releases or builds have these, and float8 does without them.
OPTIONAL = {
    "_commit_hash",
    "_is_exporting_flag",
    "_set_storage_data_ptr_access_error_msg",
    "_cuda_getDevice",
    "_cuda_getCurrentRawStream",
}


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


@functools.cache
def words_of(package):
    files = Path(importlib.import_module(package).__file__).parent.rglob("*.py")
    sources = (
        file.read_text("utf-8")
        for file in files
        if not re.search(r"/(transformers/models|diffusers/pipelines)/(?!auto/).+/", file.as_posix())
    )
    return {word for source in sources for word in re.findall(r"\w+", source)}


def imported_names(nodes):
    """Maps what each import binds to its dotted name."""
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    return {each.asname or each.name: f"{node.module}.{each.name}" for node in imports for each in node.names}


def dotted_names(nodes, library):
    imported = {library: library} | imported_names(nodes)
    chains = [ast.unparse(node).split(".") for node in nodes if isinstance(node, ast.Attribute)]
    names = [*imported.values(), *(".".join([imported[first], *rest]) for first, *rest in chains if first in imported)]
    return {name for name in names if re.fullmatch(r"[\w.]+", name) and name.split(".")[0] == library}


def loose_names(nodes):
    """Returns the attributes that are read from objects, and the strings that can name one."""
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    names = {node.attr for node in attributes if ast.unparse(node.value) not in sys.stdlib_module_names}
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return {name for name in (*names, *strings) if re.fullmatch(r"(?!__|_float8|float8)\w*_\w+", name)} - OPTIONAL


def defined_names(nodes):
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    own = {node.attr for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    return functions | own | {node.id for node in stored if isinstance(node, ast.Name)}


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_no_other_module_uses_a_private_name():
    modules = {path: nodes_of(path) for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat"}
    own = NAMED_TUPLES.union(*map(defined_names, modules.values())) | {"_getframe"}  # for diffusers_saving.py
    used = [(path.name, name) for path, nodes in modules.items() for name in imported_names(nodes).values()]
    found = [(file, name) for file, name in used if re.search(r"\._[a-zA-Z]", name) and not name.startswith("float8.")]
    for path, nodes in modules.items():
        for node in nodes:
            if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr) and node.attr not in own:
                found.append((path.name, ast.unparse(node)))
    assert [(file, name) for file, name in found if not name.startswith(("aten.", "torch.ops."))] == []


def test_torch_has_every_name():
    nodes = nodes_of(PACKAGE / "_compat/_torch.py")
    dotted = dotted_names(nodes, "torch")
    missing = [name for name in dotted if not exists(name) and (torch.version.cuda or "._cuda_" not in name)]
    missing += [name for name in _torch._COMPILER_NAMES.values() if not exists(name)]
    tensor, dynamo = torch.ones(1), torch._C._dynamo
    holders = (
        tensor,
        tensor.untyped_storage(),
        torch.nn.Module(),
        torch.ops.aten.mm.default,
        dynamo.guards,
        dynamo.eval_frame,
    )
    known = {name for holder in holders for name in dir(holder)} | {part for name in dotted for part in name.split(".")}
    known |= words_of("torch.distributed.tensor") | words_of("torch.distributed.fsdp")
    known |= set(dir(torch.compile(torch.nn.ReLU(), backend="eager")))
    assert missing + [name for name in loose_names(nodes) - known if name.startswith("_")] == []


@pytest.mark.parametrize("library", ["transformers", "diffusers", "accelerate"])
def test_a_library_has_every_name(library):
    nodes = nodes_of(PACKAGE / f"_compat/_{library}.py")
    assert [name for name in dotted_names(nodes, library) if not exists(name)] == []
    known = defined_names(nodes) | words_of(library) | set(dir(torch.nn.Module))
    assert sorted(loose_names(nodes) - known) == []


@pytest.mark.parametrize("name", IMPLEMENTED)
def test_a_library_still_asks_for_what_float8_implements(name):
    assert name in words_of(IMPLEMENTED[name])
