"""Damaged files load as weights that work, or are refused by name, within a cap on time and memory.

The mutants are seeded. FLOAT8_FUZZ_ROUNDS=5000 tries more of them.
"""

import io
import itertools
import json
import math
import multiprocessing
import os
import pickle
import pickletools
import random
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from checkpoint_support import FOREIGN, copy_of, mlp, raw, write, write_pickle

import float8

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc"),
    pytest.mark.filterwarnings("ignore:invalid .*escape", "ignore:.*use of fork"),
]

ROUNDS = int(os.environ.get("FLOAT8_FUZZ_ROUNDS", 60))
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**70,
    10**400,
    1.5,
    math.nan,
    "",
    "x",
    "re:(",
    [],
    [0],
    [[1]],
    [1, 1],
    {},
    {"a": 1},
]


def mutated_bytes(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 2, 5))):
        at, other = generator.randrange(len(data)), generator.randrange(len(data))
        replacements = (bytes([generator.randrange(256)]), bytes([data[at] ^ 1]), b"", data[other : other + 4])
        data[at : at + 1] = generator.choice(replacements)
    return bytes(data)


def mutated_json(value, generator):
    if not isinstance(value, dict | list) or not value or generator.random() < 0.1:
        return generator.choice(ODD_VALUES)
    key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    if generator.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated_json(value[key], generator)
    return value


def mutated_opcodes(data, generator):
    """Bytes mostly break a pickle's syntax. Whole opcodes give wrong types and structures instead."""
    starts = [position for *_, position in pickletools.genops(data)]
    opcodes = [data[start:end] for start, end in itertools.pairwise([*starts, len(data)])]
    at, other = generator.randrange(len(opcodes)), generator.choice(opcodes)
    odd = pickletools.optimize(pickle.dumps(generator.choice(ODD_VALUES), 2))[2:-1]
    opcodes[at] = generator.choice((odd, odd, odd, other, b"", opcodes[at] + b"\x85", opcodes[at] + other))
    return b"".join(opcodes)


def run_capped(job, seconds):
    """In a child, which may use this much CPU time and 256 MiB more memory. It prints its own traceback."""
    import resource

    def run():
        torch.set_num_threads(1)  # a fork has none of its parent's threads
        memory = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 256 * 2**20
        for limit, most in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_CORE, 0)):
            resource.setrlimit(limit, (most, most))
        job()

    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    child.join(20 * seconds)
    child.kill()
    assert child.exitcode == 0


def fuzz(folder, mutate, read=float8.load):
    def job():
        generator, refused = random.Random(0), 0
        for _ in range(ROUNDS):
            mutate(generator)
            try:
                state = read(folder)
            except (ValueError, FileNotFoundError) as error:
                assert str(folder) in str(error)
                refused += 1
            else:
                weights = [each for each in state.values() if isinstance(each, float8.Float8Tensor)]
                assert all(w.dequantize().shape == w.shape for w in weights)
        assert refused

    run_capped(job, seconds=10 + ROUNDS // 20)


def preamble():
    """Of the format before torch 1.6."""
    return b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))


# Memo 0 ends as a tuple of 2**40 leaves.
SHARED_TUPLES = b"K\x00q\x00" + b"h\x00\x86q\x00" * 40
LONG_TUPLE = b"(" + b"K\x01" * 20_000 + b"tq\x00"
LONG_LIST = b"]q\x00(" + b"".join(pickle.dumps((str(i), 0), 2)[2:-1].replace(b"q\x00", b"") for i in range(5000)) + b"e"
EXHAUSTING = {
    "a bytearray's wrong length": b"\x96" + (10**10).to_bytes(8, "little"),
    "a string's wrong length": b"\x8d" + (2**63 - 1).to_bytes(8, "little"),
    "a far memo": b"Nr\xff\xff\xff\x7f",
    "a key of shared tuples": b"}" + SHARED_TUPLES + b"K\x01s",
    "a set of shared tuples": b"\x8f(" + SHARED_TUPLES + b"\x90",
    "a frozenset of shared tuples": b"(" + SHARED_TUPLES + b"\x91",
    "a tensor of shared tuples": b"}U\x01wctorch._utils\n_rebuild_tensor_v2\n" + SHARED_TUPLES + b"Rs",
    "a global named by shared tuples": SHARED_TUPLES + b"h\x00\x93",
    "a key of deep tuples": b"})" + b"\x85" * 300_000 + b"K\x01s",
    "deep calls": b"ctorch\ndevice\nq\x00" + b"h\x00" * 50_000 + b")" + b"R\x85" * 50_000 + b"R",
    "a list inside itself": b"}U\x01a]q\x00h\x00as",
    "copies of a shape": b"(ctorch\nSize\nq\x01" + LONG_TUPLE + b"h\x01h\x00\x85R" * 20_000 + b"t",
    "copies of a dict": b"(ccollections\nOrderedDict\nq\x09" + LONG_LIST + b"h\x09h\x00\x85R" * 20_000 + b"t",
    "keys with one hash": b"]}(" + b"".join(b"L%dL\nN" % (i * (2**61 - 1)) for i in range(60_000)) + b"ua",
    "many globals": b"(" + b"".join(b"ca\nb%d\n" % i for i in range(30_000)) + b"t",
}


@pytest.mark.parametrize("case", EXHAUSTING)
def test_pickles_that_would_exhaust_an_unpickler(case, tmp_path):
    data = b"\x80\x04" + EXHAUSTING[case] + b"."
    (tmp_path / "stream.pt").write_bytes(preamble() + data)

    def job():
        for file in (write_pickle(tmp_path / "zip.pt", data), tmp_path / "stream.pt"):
            with pytest.raises(ValueError, match=file.name):
                float8.load(file)

    run_capped(job, seconds=10)


def test_shapes_that_would_overflow(tmp_path):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [0, 2**40, 2**40], "data_offsets": [0, 0]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match=r"model\.safetensors: w: its shape"):
        float8.load(tmp_path)


@pytest.mark.parametrize("mutated", [mutated_bytes, mutated_opcodes])
@pytest.mark.parametrize(
    "name", ["ao011_v1_static_tensor", "ao013_dyn_row_bounds", "ao018_mxfp8", "../native-v1/layouts"]
)
def test_fuzzed_pickles(name, mutated, tmp_path):
    with zipfile.ZipFile(FOREIGN / name / "model.pt") as archive:
        members = {"model/" + each.partition("/")[2]: archive.read(each) for each in archive.namelist()}
    data = members["model/data.pkl"]
    fuzz(tmp_path, lambda generator: write_pickle(tmp_path / "model.pt", mutated(data, generator), members))


def test_fuzzed_pickles_from_before_torch_1_6(tmp_path):
    float8.quantize_(model := mlp((4, 4, 4)))
    torch.save({"model": [model.state_dict()]}, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    stream.seek(0)
    sections = []
    for _ in range(5):
        start, _ = stream.tell(), list(pickletools.genops(stream))
        sections.append(stream.getvalue()[start : stream.tell()])
    sections.append(stream.read())

    def mutate(generator):
        at = generator.choice((1, 2, 3, 3, 3, 3, 4, 5))
        mutated = mutated_bytes if at == 5 else generator.choice((mutated_bytes, mutated_opcodes))
        (tmp_path / "model.pt").write_bytes(
            b"".join([*sections[:at], mutated(sections[at], generator), *sections[at + 1 :]])
        )

    fuzz(tmp_path, mutate)


@pytest.mark.parametrize("name", ["ao018_dyn_row/model.pt", "comfy_quant_tensors/model.safetensors"])
def test_fuzzed_containers(name, tmp_path):
    data, file = (FOREIGN / name).read_bytes(), tmp_path / name.partition("/")[2]

    def mutate(generator):
        head, middle, tail = data[:600], data[600:-900], data[-900:]
        is_head = generator.random() < 0.5
        file.write_bytes(
            mutated_bytes(head, generator) + middle + tail
            if is_head
            else head + middle + mutated_bytes(tail, generator)
        )

    fuzz(tmp_path, mutate)


@pytest.mark.parametrize("name", ["layouts", "ao014_safetensors_colon", "hf_ao018_dyn_row", "comfy_metadata_header"])
def test_fuzzed_metadata(name, tmp_path):
    tensors, metadata = raw((folder := copy_of(name, tmp_path)) / "model.safetensors")

    def mutate(generator):
        key = generator.choice(sorted(metadata.keys() - {"format"}))
        write(
            folder, tensors, metadata=metadata | {key: json.dumps(mutated_json(json.loads(metadata[key]), generator))}
        )

    fuzz(folder, mutate)


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{name}/config.json"
            for name in ("ct_fp8_block_ragged", "ct_mxfp8", "hf_fp8_block", "fbgemm_fp8", "modelopt_fp8_block")
        ),
        "deepseek_block_ue8m0_sharded/model.safetensors.index.json",
    ],
)
def test_fuzzed_json_files(name, tmp_path):
    folder = copy_of(name.partition("/")[0], tmp_path)
    value = json.loads((tmp_path / name).read_text())
    value = {key: value[key] for key in ("quantization_config", "weight_map", "dtype") if key in value}
    fuzz(folder, lambda generator: (tmp_path / name).write_text(json.dumps(mutated_json(value, generator))))


def test_fuzzed_adapter_configs(tmp_path):
    shapes = {"experts.lora_A.weight": (6, 4), "experts.lora_B.weight": (4, 6)}
    write(tmp_path, {key: torch.ones(shape) for key, shape in shapes.items()})
    (tmp_path / "model.safetensors").rename(tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "peft_version": "0.21.0", "r": 2, "lora_alpha": 4, "use_rslora": True}
    config |= {"target_parameters": ["experts.w"], "alpha_pattern": {"w": 3}, "auto_mapping": {"unsloth_fixed": True}}
    config["unsloth_fused_expert_lora"] = {"parameters": {"w": {"lora_B_layout": "rank_major"}}}

    def merge(folder):
        model = torch.nn.ModuleDict({"experts": torch.nn.ParameterDict({"w": torch.zeros(3, 4, 4)})})
        assert float8.apply_lora_(model, folder) == ["experts.w"] and model.experts.w.isfinite().all()
        return {}

    file = tmp_path / "adapter_config.json"
    fuzz(tmp_path, lambda generator: file.write_text(json.dumps(mutated_json(config, generator))), merge)
