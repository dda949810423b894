"""The package as a whole: what importing it does, how its modules depend on each other, and its wheel."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import zipfile

from expecttest import assert_expected_inline
from support import ROOT, run_python

import float8

# Each imports only from those before it.
LAYERS = """
    _compat metadata recipe reference kernels autograd ops tensor compile model offload accuracy model.conversion
    names lora checkpoint integrations training attention explanation generation contract cli __main__
""".split()  # noqa: SIM905


def imports_by_module():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "float8").rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from (
                    name if (name := f"{node.module}.{alias.name}") in paths else node.module for alias in node.names
                )

    return {module: set(imported(path)) & set(paths) for module, path in paths.items()}


def test_imports_go_one_way():
    def layer(module):
        name = module.removeprefix("float8.")
        if "contract" in name.split("."):  # Each operation's folder holds its own part of the contract.
            return LAYERS.index("contract")
        return len(LAYERS) if module == "float8" else LAYERS.index(name if name in LAYERS else name.split(".")[0])

    imports = imports_by_module()
    assert [(module, other) for module in imports for other in imports[module] if layer(other) > layer(module)] == []
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle
    hidden = [path for path in (ROOT / "float8").rglob("*.py") if "import_module" in path.read_text("utf-8")]
    assert hidden == [ROOT / "float8/contract/registry.py"]  # It finds each operation's cases by their module's name.


def test_ci_tries_the_oldest_releases_that_are_declared():
    declared = re.findall(r'"(torch|transformers|diffusers)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert len(declared) == 3
    pins = re.findall(r"(\w+)==([\d.]+)\.0\b", (ROOT / "Makefile").read_text("utf-8").partition("test-oldest:")[2])
    assert set(declared) <= set(pins)


def test_the_public_names():
    assert_expected_inline(
        " ".join(float8.__all__),
        """AdamW Float8Tensor Recipe apply_lora_ calibrate compare dequantize_ explain from_pretrained generate load load_ merge_lora quantize quantize_ save scaled_dot_product_attention set_attention set_gradients set_loras stochastic_round""",
    )


def test_importing_and_quantizing_need_nothing_else_and_change_nothing_global():
    program = """
        import sys
        for name in ("numpy", "transformers", "diffusers", "accelerate", "huggingface_hub", "tqdm"):
            sys.modules[name] = None
        import torch
        import torch._inductor.config
        from torch import nn

        def state():
            patchable = [dict(vars(each)) for each in (nn.functional, nn.Linear, nn.Module, torch.Tensor)]
            return torch._inductor.config.save_config(), torch.get_float32_matmul_precision(), patchable

        before = state()
        import float8
        model = nn.Sequential(nn.Linear(64, 64))
        float8.quantize_(model)
        adapter = {"0.lora_A.weight": torch.ones(2, 64), "0.lora_B.weight": torch.ones(64, 2)}
        float8.apply_lora_(model, [(adapter, 0.1), (adapter, 0.2)])
        print(list(model(torch.ones(64)).shape), state() == before, torch.cuda.is_initialized())
    """
    assert run_python(program) == "[64] True False"


def test_the_wheel_is_pure_and_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "float8", source / "float8", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source).as_posix() for path in (source / "float8").rglob("*") if path.is_file()}
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("float8/")} == expected
        archive.extractall(site)

    program = """
        import torch, float8
        from float8.kernels.runtime.cuda import compiler
        y = torch.nn.functional.linear(torch.ones(8), float8.quantize(torch.eye(8) * 448))
        print(float8.__file__, y.sum().item(), "ptx.cuh" in compiler.read_sources())
    """
    assert run_python(program, cwd=tmp_path, PYTHONPATH=str(site)) == f"{site / 'float8/__init__.py'} 3584.0 True"
