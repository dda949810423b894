"""`float8.generate` gives what `model.generate` gives. In float32 that holds token for token."""

import copy
import gc
import threading
import weakref
from unittest import mock

import peft
import pytest
import torch
from architectures import build, transformers
from language_models import CACHE, WITH_LOGITS, assert_same_generation, both_ways, language_model, prompts, took_a_graph
from support import relative_error
from torch._dynamo.testing import CompileCounterWithBackend

import float8
from float8._compat._torch import forget_cublas_workspaces
from float8.generation import cuda_graphs, decoder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "output_scores": True},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "suppress_tokens": [5, 6]},
        {"eos_token_id": list(range(10, 30)), "max_new_tokens": 40},
        {"eos_token_id": list(range(10, 60)), "min_new_tokens": 5},
    ],
    ids=lambda options: ",".join(options),
)
def test_ways_of_choosing_tokens(options, device):
    model = language_model(device=device)
    ours, theirs = assert_same_generation(model, **prompts(device), **options)
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-3, atol=1e-3)
    assert torch.equal(*both_ways(model, **prompts(device), **options))


def test_it_draws_the_random_numbers_that_transformers_draws(device):
    model, options = language_model(device=device), {"do_sample": True, "eos_token_id": list(range(10, 60))}
    after = []
    for generate in (float8.generate, type(model).generate):
        torch.manual_seed(0)
        generate(model, **prompts(device), **options)
        after.append(torch.rand(1, device=device))
    assert torch.equal(*after)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {}),
        ("mixtral", {"sliding_window": 5}),
        ("qwen2_moe", {}),
        ("gpt_oss", {"sliding_window": 6}),
    ],
)
def test_windows_sinks_and_mixtures(name, changes, device):
    float8.quantize_(model := language_model(name, device, **changes), float8.Recipe(activations="none"))
    assert_same_generation(model, **prompts(device), max_new_tokens=110)


def test_the_cache_grows_as_the_call_goes_on(monkeypatch, device):
    monkeypatch.setattr(decoder, "_TOKENS_AHEAD", 8)
    assert_same_generation(language_model(device=device), **prompts(device), max_new_tokens=140)


def test_no_step_runs_past_the_last_position(device):
    model = language_model("gpt2", device, n_positions=12)
    stop = transformers.StoppingCriteriaList([lambda ids, scores: torch.full_like(ids[:, 0], ids.shape[1] > 12).bool()])
    assert_same_generation(model, **prompts(device, [9]), stopping_criteria=stop, max_new_tokens=50)


def test_steps_run_ahead_of_the_host_beyond_the_stated_positions(monkeypatch):
    model, calls = language_model(max_position_embeddings=4), mock.Mock()
    step = decoder.Decoder.step
    monkeypatch.setattr(decoder.Decoder, "step", lambda *arguments: (calls.step(), step(*arguments))[1])
    float8.generate(model, **prompts(), streamer=calls, max_new_tokens=3)
    assert [name for name, *_ in calls.mock_calls] == ["put", "step", "put", "step", "put", "put", "end"]


def test_a_cache_that_holds_the_whole_prompt_goes_to_transformers():
    model, inputs = language_model(), prompts()
    with torch.no_grad():
        cache = model(**inputs)[CACHE]
    assert_same_generation(model, lambda: {CACHE: copy.deepcopy(cache)}, **inputs, is_fast=False)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("kind", ["DynamicCache", "KVCache"])
def test_going_on_from_an_earlier_cache(kind, window, device):
    model = language_model("mixtral", device, sliding_window=window)
    make = float8.KVCache if kind == "KVCache" else transformers.DynamicCache
    results = []
    for generate in (float8.generate, type(model).generate):
        cache, tokens = make(config=model.config), prompts(device, [70])["input_ids"]
        for options in ({"max_new_tokens": 70}, {"eos_token_id": list(range(10, 40))}, {"max_new_tokens": 3}):
            tokens = torch.cat([tokens, tokens[:, :2]], dim=1)
            tokens = generate(model, tokens, attention_mask=torch.ones_like(tokens), **{CACHE: cache}, **options)
            assert cache.get_seq_length() == tokens.shape[1] - 1
        results.append((tokens, cache.layers[0].keys[:, :, -5:]))
    assert took_a_graph(model)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.hub
def test_streamers_and_stop_strings(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, streamers = language_model(device=device, vocab_size=len(tokenizer)), []
    inputs = tokenizer("Once upon a time", return_tensors="pt").to(device)
    stop = tokenizer.decode(model.generate(**inputs)[0, -6])
    model.generation_config.stop_strings = [stop]

    def with_streamer():
        streamers.append(mock.Mock())
        return {"streamer": streamers[-1]}

    ours, _ = assert_same_generation(model, with_streamer, **inputs, tokenizer=tokenizer)
    assert ours.sequences.shape[1] == inputs.input_ids.shape[1] + 7
    calls = [[(name, [each.tolist() for each in args]) for name, args, _ in each.mock_calls] for each in streamers]
    assert calls[0] == calls[1]
    with pytest.raises(ValueError, match="could not locate a tokenizer"):
        float8.generate(model, **inputs)


def test_a_graph_is_kept_until_the_model_changes(monkeypatch, device):
    monkeypatch.setattr(cuda_graphs, "record", record := mock.Mock(wraps=cuda_graphs.record))
    float8.quantize_(model := language_model(device=device), float8.Recipe(activations="none"))
    other, layer = copy.deepcopy(model), "model.layers.1.mlp.up_proj"
    lora = {f"{layer}.lora_A.weight": torch.randn(2, 64), f"{layer}.lora_B.weight": torch.randn(96, 2)}
    for _ in range(2):
        with torch.inference_mode():
            assert_same_generation(model, **prompts(device))
        assert_same_generation(model, **prompts(device, [3, 2, 5]))
    assert record.call_count == 1
    for change in (
        lambda: model.get_submodule(layer).weight.mul_(2),
        lambda: float8.set_loras(model, [lora]),
        lambda: float8.set_loras(model, []),
        lambda: model.load_state_dict(other.state_dict(), assign=True),
        lambda: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
        lambda: float8.dequantize_(model),
    ):
        change()
        assert_same_generation(model, **prompts(device))
    model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    assert_same_generation(model, **prompts(device), is_fast=False)


def test_a_prompt_that_changes_the_model_gets_a_new_graph(device):
    class Scaled(torch.nn.Module):
        factor = 1

        def forward(self, x):
            if x.shape[1] > 10:
                self.factor = 2
            return x * self.factor

    model = language_model(device=device)
    model.model.norm = Scaled()
    for length in (5, 20):
        assert_same_generation(model, **prompts(device, [length]))


@pytest.mark.gpu
def test_a_graph_outlives_other_graphs_and_the_allocators_cache():
    """cuBLAS splits so long a sum, and then writes to its workspace."""
    first, second = (language_model(device="cuda", intermediate_size=2**15).bfloat16() for _ in range(2))
    float8.generate(first, **prompts("cuda"))
    expected = float8.generate(second, **prompts("cuda"))
    del first
    gc.collect()
    forget_cublas_workspaces()  # as torch's compiler does
    torch.cuda.empty_cache()
    assert torch.equal(float8.generate(second, **prompts("cuda")), expected) and took_a_graph(second)


def test_peft_adapters(device):
    float8.quantize_(base := language_model(device=device), float8.Recipe(activations="none"))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1
    )
    model = peft.get_peft_model(base, config)
    assert_same_generation(model, **prompts(device), is_fast=False)
    assert "Call model.eval()" in float8.generate.explain(model)
    adapted, _ = assert_same_generation(model.eval(), **prompts(device))
    with model.disable_adapter():
        plain, _ = assert_same_generation(model, **prompts(device))
    assert not torch.equal(adapted.sequences, plain.sequences)
    prompted = peft.get_peft_model(
        language_model(device=device), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    assert_same_generation(prompted.eval(), **prompts(device), is_fast=False)


def test_adapters_that_are_chosen_for_one_call_do_not_outlast_it(device):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model, inputs = peft.get_peft_model(language_model(device=device), config).eval(), prompts(device)
    before = model(**inputs).logits
    assert_same_generation(model, **inputs, adapter_names=["__base__", "default", "__base__"], is_fast=False)
    assert torch.equal(model(**inputs).logits, before)
    assert_same_generation(model, **inputs)


@pytest.mark.parametrize(
    ("options", "changes", "reason"),
    [
        ({"num_beams": 2}, {}, "the call asks for beam search"),
        ({"prompt_lookup_num_tokens": 2}, {}, "the call asks for assisted generation"),
        ({"use_cache": False}, {}, "the call has no cache"),
        ({"output_hidden_states": True}, {}, "the call has output_hidden_states"),
        ({}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "waits for the GPU"),
    ],
)
def test_other_calls_go_to_transformers(options, changes, reason, device):
    model = language_model(device=device, **changes)
    assert_same_generation(model, **prompts(device, [9]), **options, is_fast=False)
    assert reason in float8.generate.explain(model)


def test_a_cpu_and_an_encoder_go_to_transformers(monkeypatch):
    assert_same_generation(build("t5", decoder_start_token_id=0), **prompts(), max_new_tokens=3, is_fast=False)
    monkeypatch.undo()
    assert_same_generation(model := language_model(), **prompts(), is_fast=False)
    assert float8.generate.explain(model) == "model.generate, because the model is on cpu, and not on one CUDA GPU"


def test_a_static_cache_is_not_needed(device):
    model = language_model(device=device)
    tokens = float8.generate(model, **prompts(device), cache_implementation="static")
    assert took_a_graph(model) and torch.equal(tokens, model.generate(**prompts(device)))


@pytest.mark.parametrize("options", [{"temprature": 1}, {"max_new_tokens": 0}, {"do_sample": True, "top_k": -1}])
def test_a_wrong_argument_gets_transformers_error(options):
    model, errors = language_model(), []
    for generate in (float8.generate, type(model).generate):
        with pytest.raises(ValueError) as error:
            generate(model, **prompts(), **options)
        errors.append(str(error.value))
    assert errors[0] == errors[1]
    with pytest.raises(TypeError, match="not a Linear"):
        float8.generate(torch.nn.Linear(1, 1))


def test_running_out_of_memory_leaves_the_model_usable(monkeypatch, device):
    model = language_model(device=device)
    before = model.config.to_dict(), model.config._attn_implementation, [set(vars(each)) for each in model.modules()]
    attend, calls = decoder._attend, iter(range(3))  # The fourth call falls in the capture.

    def runs_out(*arguments):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return attend(*arguments)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(decoder, "_attend", runs_out)
        float8.generate(model, **prompts(device))
    assert before == (
        model.config.to_dict(),
        model.config._attn_implementation,
        [set(vars(each)) for each in model.modules()],
    )
    assert_same_generation(model, **prompts(device), do_sample=True)


def test_threads_may_share_a_model(device):
    model, results = language_model(device=device), {}
    inputs = [prompts(device, [length]) for length in range(3, 7)]

    def work(index):
        results[index] = float8.generate(model, **inputs[index], do_sample=True, top_k=1)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(inputs))]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert all(torch.equal(results[index], model.generate(**each)) for index, each in enumerate(inputs))


@pytest.mark.gpu
def test_what_is_kept_can_be_freed_and_keeps_no_model_alive():
    model = language_model(device="cuda").bfloat16()
    float8.generate(model, **prompts("cuda"))
    float8.generate.cache_clear()
    gc.collect()  # Or what earlier tests have left might go meanwhile.
    before = torch.cuda.memory_allocated()
    float8.generate(model, **prompts("cuda"), max_new_tokens=200)
    assert torch.cuda.memory_allocated() > before + 2 * 2 * 3 * 2 * 200 * 64 * 2
    float8.generate.cache_clear()
    assert torch.cuda.memory_allocated() == before
    float8.generate(model, **prompts("cuda"))
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None and not decoder.KEPT


def test_one_compiled_form_serves_every_layer_and_length(monkeypatch, fresh_compiler):
    counter, compile_ = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=counter, **options))
    float8.quantize_(model := language_model(num_hidden_layers=3))
    for length in (5, 200):
        assert_same_generation(model, **prompts(lengths=[length]), disable_compile=False, max_new_tokens=3)
    assert float8.generate.explain(model) == "a CUDA graph of compiled layers" and counter.frame_count == 1


def test_layers_that_do_not_compile_run_as_they_are(monkeypatch, fresh_compiler):
    compile_, backend = torch.compile, mock.Mock(side_effect=RuntimeError("no Triton"), __name__="broken")
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    assert_same_generation(model := language_model(), **prompts(), disable_compile=False)
    assert "torch.compile did not take" in float8.generate.explain(model)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "has_fp8_cache"),
    [("llama", torch.bfloat16, False), ("llama", torch.float16, True), ("gpt_oss", torch.bfloat16, True)],
)
def test_the_kernels_and_the_compiler(name, dtype, has_fp8_cache):
    """In 16 bits the tokens may part, so transformers is made to choose the same ones."""
    model = language_model(name, "cuda", initializer_range=0.05, **{"sliding_window": 70} if name == "gpt_oss" else {})
    float8.quantize_(model.to(dtype), float8.Recipe(activations="none"))

    def run(generate, **options):
        cache = {CACHE: float8.KVCache(model.config)} if has_fp8_cache else {}
        return generate(model, **prompts("cuda", [150, 31]), **cache, **WITH_LOGITS, max_new_tokens=100, **options)

    ours = run(float8.generate, disable_compile=False)
    assert float8.generate.explain(model) == "a CUDA graph of compiled layers"
    theirs = run(type(model).generate, prefix_allowed_tokens_fn=lambda row, ids: [ours.sequences[row, len(ids)].item()])
    errors = torch.tensor([relative_error(*pair) for pair in zip(ours.logits, theirs.logits, strict=True)])
    assert errors.quantile(0.8) < 0.03  # A mixture's route may flip now and then.


def test_the_prompt_takes_the_attention_that_was_set(device):
    model = language_model(device=device, max_position_embeddings=256)
    inputs = prompts(device, lengths=(140, 130))
    options = WITH_LOGITS | {"max_new_tokens": 3}
    float8.set_attention(model, "fp8")
    expected = model.generate(**inputs, **options).logits
    actual = float8.generate(model, **inputs, **options).logits
    assert took_a_graph(model)
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1:], expected[1:], atol=0.02, rtol=0.02)
    float8.set_attention(model, None)
    assert device == "cuda" or not torch.equal(float8.generate(model, **inputs, **options).logits[0], actual[0])
