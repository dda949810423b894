"""One module for each family of formats. A reader turns stored tensors into entries; a writer does the reverse."""

from float8.checkpoint.formats import (
    auto_round,
    comfy,
    compressed_tensors,
    fbgemm,
    fp8,
    hunyuan,
    mistral,
    modelopt,
    native,
    quark,
    torchao,
    unmarked,
)

# The first that detects a checkpoint reads it. Marks in the files come before config.json, which may be stale.
FAMILIES = (
    native.FORMAT,
    torchao.FORMAT,
    comfy.FORMAT,
    mistral.FORMAT,
    compressed_tensors.FORMAT,
    auto_round.FORMAT,
    fp8.FORMAT,
    fp8.MXFP8,
    fbgemm.FORMAT,
    modelopt.FORMAT,
    quark.FORMAT,
    hunyuan.FORMAT,
    unmarked.SCALED,
    unmarked.PLAIN_CAST,
    unmarked.DENSE,
)
