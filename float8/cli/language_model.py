"""Loads a language model and cuts a text into batches for it, for the subcommands that need data."""

import argparse
import re
from typing import Any

import torch

from float8.integrations import from_pretrained


def add_arguments(parser: Any, windows: int) -> None:
    parser.add_argument(
        "--windows", type=positive, default=windows, help=f"the most pieces of the text to use; default: {windows}"
    )
    parser.add_argument(
        "--window-size", type=positive, default=2048, metavar="TOKENS", help="default: 2048, or the model's limit"
    )
    parser.add_argument("--device", type=device, help="where the model runs; default: cuda if there is one, or cpu")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA
        raise argparse.ArgumentTypeError(str(error).partition("\n")[0]) from None


def load(source: str, arguments: argparse.Namespace, **options: Any) -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError("running a model needs transformers: pip install 'float8[transformers]'") from None

    transformers.logging.disable_progress_bar()
    try:
        model = from_pretrained(source, **options)
    except ValueError as error:
        if "model_class" not in str(error):  # which only Python can pass
            raise
        problem = re.split(r"; pass |\. If ", str(error))[0]
        advice = "The command needs a folder whose config.json names one of transformers' own models"
        raise ValueError(f"{problem}. {advice}. For any other, use quantize_ and compare in Python") from None
    if getattr(model, "main_input_name", None) != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(f"a {type(model).__name__} does not run on text alone; in Python, pass batches of its inputs")
    return model.to(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def batches(text: str, model: Any, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Takes windows from all over the text, each with the special tokens that the tokenizer gives a whole text."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"{model.name_or_path} has no tokenizer that transformers can open: {error}") from None
    encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    tokens, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
    if all(is_special) or len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise ValueError(f"{model.name_or_path} has no tokenizer that reads the text")
    first, end = is_special.index(0), len(tokens) - is_special[::-1].index(0)
    opening, body, closing = tokens[:first], tokens[first:end], tokens[end:]

    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or arguments.window_size
    size = max(1, min(arguments.window_size, limit, tokenizer.model_max_length) - len(opening) - len(closing))
    starts = range(0, len(body), size)
    count = min(arguments.windows, len(starts))
    windows = (body[start : start + size] for start in (starts[i * len(starts) // count] for i in range(count)))
    options = {"use_cache": False} if model.can_generate() else {}
    return [{"input_ids": torch.tensor([opening + each + closing], device=model.device)} | options for each in windows]
