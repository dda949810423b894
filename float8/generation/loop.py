"""The loop that takes the place of transformers' own for greedy and sampled decoding.

The GPU never waits for the host. transformers' own processors and criteria are queued behind each step, and the next
step behind them. Only then does the host ask whether the last token was the end, so a call may run one step in vain.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from float8._compat import _transformers
from float8.generation import cuda_graphs
from float8.generation.decoder import RECORDING, Decoder
from float8.generation.refusals import Unsupported, refuse_call


class Loop:
    """A `custom_generate` for one call. Afterwards, `way` says how its steps ran, or `refusal` why none did."""

    def __init__(self, streamer: Any, has_own_cache: bool) -> None:
        self._streamer, self._has_own_cache = streamer, has_own_cache
        self.way = self.refusal = ""

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        config = generation_config
        cache_name = "cache" if "cache" in model_kwargs else "past_key_values"  # transformers is renaming it
        inputs = {name: value for name, value in model_kwargs.items() if name != cache_name}
        cache: Any = model_kwargs.get(cache_name) if config.use_cache else None
        try:
            refuse_call(model, input_ids, config, inputs, cache)
            decoder = Decoder(model, cache_name, cache, len(input_ids), compiles=not config.disable_compile)
        except Unsupported as reason:  # PEFT takes a call's hooks off the model only if the call returns.
            self.refusal = str(reason)
            return None
        if self._streamer is not None:
            self._streamer.put(input_ids.cpu())
        # A step in vain must not be the first to run past a table of positions.
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        step_past_table = positions - int(inputs["position_ids"][:, -1].max()) - 1

        logits = _transformers.prefill(model, input_ids, config, model_kwargs).logits[:, -1]
        # A criterion of the user's takes the place of the config's own length.
        most_steps = stopping_criteria.max_length - input_ids.shape[1] - 1
        keeps_cache = self._has_own_cache or config.return_dict_in_generate
        decoder.start(inputs.get("attention_mask"), inputs["position_ids"], most_steps, keeps_cache)
        chooser, steps = _Chooser(input_ids, logits_processor, stopping_criteria, config), 0
        try:
            while True:
                tokens = chooser.choose(logits)
                fetch = cuda_graphs.fetch_later(torch.stack((tokens, chooser.is_unfinished)))
                if runs_ahead := steps < most_steps and steps != step_past_table:
                    logits = decoder.step(tokens)
                new_tokens, is_unfinished = fetch()
                if self._streamer is not None:
                    self._streamer.put(new_tokens.clone())
                if not is_unfinished.any():
                    break
                if not runs_ahead:
                    logits = decoder.step(tokens)
                steps += 1
        finally:
            decoder.finish(steps)
        decoder.keep()
        if self._streamer is not None:
            self._streamer.end()
        self.way = decoder.way
        if not config.return_dict_in_generate:
            return chooser.sequences
        outputs: dict[str, Any] = {"scores": chooser.scores, "logits": chooser.logits, cache_name: cache}
        return GenerateDecoderOnlyOutput(sequences=chooser.sequences, **outputs)


class _Chooser:
    """Turns each step's logits into tokens as transformers does, and keeps what the call will return."""

    def __init__(self, input_ids: Any, logits_processor: Any, stopping_criteria: Any, config: Any) -> None:
        self.sequences, self._samples = input_ids, config.do_sample
        self._process, self._stops = logits_processor, stopping_criteria
        self.is_unfinished = input_ids.new_ones(len(input_ids), dtype=torch.bool)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        has_end_token = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        self._padding = _transformers.pad_token(config) if has_end_token else None

    def choose(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.float32, copy=True)
        scores = self._process(self.sequences, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if self._samples:
            with RECORDING:
                tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1)
        else:
            tokens = scores.argmax(-1)
        if self._padding is not None:
            tokens = tokens.where(self.is_unfinished, self._padding)
        self.sequences = torch.cat([self.sequences, tokens[:, None]], dim=-1)
        self.is_unfinished = self.is_unfinished & ~self._stops(self.sequences, self.scores)
        return tokens
