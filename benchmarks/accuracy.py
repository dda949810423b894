"""Nearest rounding against fitting, on data that the weights were not fitted to. Models are in float32.

Run: python benchmarks/accuracy.py smollm2 | head | gpt2 | vit FOLDER_OF_IMAGES | whisper FOLDER_OF_WAV_FILES

Language models are fitted to Python's documentation, and measured on the GPL-3. ViT is fitted to every other image,
and measured on the rest. whisper is fitted to espeak-ng's reading of the GPL-3, and measured on the recordings.
"""

import argparse
import copy
import subprocess
import tempfile
import wave
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from timing import print_header, print_row

import float8
from float8 import Recipe

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPL = Path(__file__).parents[1] / "tests/model/sample_text_gpl3.txt"
WINDOW = 512
SAMPLING_RATE = 16000


def language_model(name, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def windows(text):
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
        return [{"input_ids": window, "use_cache": False} for window in tokens.split(WINDOW, dim=1)[:-1]]

    documentation = windows("\n".join(topics.values()))
    fitted_to = documentation[:: len(documentation) // arguments.windows][: arguments.windows]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, fitted_to, windows(GPL.read_text("utf-8"))[:4]


def vit(arguments):
    from PIL import Image

    def pixels(file):
        image = Image.open(file).convert("RGB").resize((224, 224))
        values = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
        return {"pixel_values": values.view(1, 224, 224, 3).permute(0, 3, 1, 2) / 127.5 - 1}

    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    batches = [pixels(file) for file in sorted(arguments.folder.iterdir()) if file.suffix in (".png", ".jpg")]
    return model, batches[::2], batches[1::2]


def whisper(arguments):
    name = "openai/whisper-small"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)

    def samples(file):
        with wave.open(str(file)) as audio:
            if (audio.getnchannels(), audio.getsampwidth()) != (1, 2):
                raise ValueError(f"{file} must be mono, with 16 bits")
            values = torch.frombuffer(bytearray(audio.readframes(audio.getnframes())), dtype=torch.int16) / 2**15
            stretch = SAMPLING_RATE / audio.getframerate()
        return torch.nn.functional.interpolate(values[None, None], scale_factor=stretch, mode="linear")[0, 0]

    def transcribed(speech):
        """In pieces of 30 seconds. The decoder reads the original model's own transcript."""
        for piece in speech.split(30 * SAMPLING_RATE):
            features = extract(piece.numpy(), sampling_rate=SAMPLING_RATE, return_tensors="pt").input_features
            output = model.generate(features, language="en", return_dict_in_generate=True)
            yield {"input_features": features, "decoder_input_ids": output.sequences, "use_cache": False}

    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-w", file.name, " ".join(GPL.read_text("utf-8").split()[:600])], check=True)
        synthetic = samples(file.name)[: 120 * SAMPLING_RATE]
    recorded = torch.cat([samples(file) for file in sorted(arguments.folder.rglob("*.wav"))])
    return model, list(transcribed(synthetic)), list(transcribed(recorded[: 30 * SAMPLING_RATE]))


CASES = {
    "smollm2": lambda arguments: language_model(SMOLLM2, arguments),
    "head": lambda arguments: language_model(SMOLLM2, arguments),  # with its tied head and embedding in fp8 too
    "gpt2": lambda arguments: language_model("openai-community/gpt2", arguments),
    "vit": vit,
    "whisper": whisper,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, to fit to; default: 16")
    arguments = parser.parse_args()
    if arguments.case in ("vit", "whisper") and arguments.folder is None:
        parser.error(f"{arguments.case} needs a folder")

    transformers.logging.disable_progress_bar()
    original, fitted_to, held_out = CASES[arguments.case](arguments)
    overrides = {"lm_head": Recipe()} if arguments.case == "head" else None
    title = f"{arguments.case}: fitted to {len(fitted_to)} batches, measured on {len(held_out)} others"
    print_header(title, "rounding", "activations", "KL", "top-1", "error")
    for rounding, batches in (("nearest", None), ("fitted", fitted_to)):
        model = copy.deepcopy(original)
        float8.quantize_(model, overrides=overrides, batches=batches)
        for activations in ("none", "dynamic"):
            result = float8.compare(original, model, held_out, activations=activations, layers=False)
            print_row(rounding, activations, f"{result.kl:.3g}", f"{result.top1:.1%}", f"{result.error:.2%}")
