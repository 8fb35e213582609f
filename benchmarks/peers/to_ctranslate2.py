"""Writes a checkpoint in CTranslate2's format: `to_ctranslate2 MODEL FOLDER`."""

import sys

from ctranslate2.converters import TransformersConverter


def main(model: str, folder: str) -> None:
    converter = TransformersConverter(model, copy_files=["tokenizer.json"])
    converter.convert(folder, quantization="float32", force=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
