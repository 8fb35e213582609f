"""Quantizes a GGUF file with llama.cpp: `quantize SOURCE TARGET KIND`."""

import ctypes
import os
import sys

import llama_cpp


def main(source: str, target: str, kind: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    try:
        settings.ftype = getattr(llama_cpp, "LLAMA_FTYPE_ALL_F32" if kind == "F32" else f"LLAMA_FTYPE_MOSTLY_{kind}")
    except AttributeError:
        raise SystemExit(f"llama.cpp has no kind of file named {kind}") from None
    llama_cpp.llama_backend_init()
    if status := llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        raise SystemExit(f"llama_model_quantize returned {status}")


if __name__ == "__main__":
    main(*sys.argv[1:])
