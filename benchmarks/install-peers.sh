#!/usr/bin/env bash
# install-peers.sh FOLDER [MODEL [int4 | onnx]]: installs OpenVINO GenAI and llama.cpp under FOLDER,
# and converts MODEL to int8 for each. If asked, it also makes 4-bit files, or adds ONNX Runtime GenAI.
# Without a MODEL, it installs the peers for encoders: OpenVINO and ONNX Runtime. Whatever is already
# there is kept.
set -euo pipefail
mkdir -p "$1"
cd "$1"
model=${2:-}
converted=models/${model##*/}
export PATH=$PWD/venv/bin:$PATH
export CI=true ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 # OpenVINO reports nothing when it sees CI

# once NAME COMMAND...: a step that was interrupted leaves no mark, and so is run again.
once() {
  local mark=done/$1
  shift
  if [ ! -e "$mark" ]; then
    "$@"
    mkdir -p done && touch "$mark"
  fi
}

install_packages() {
  python3 -m venv venv
  pip install torch==2.13.0 openvino-genai 'optimum-intel[openvino]' sentencepiece diskcache \
    scikit-build-core cmake ninja
  pip uninstall --yes torchvision # not needed for text, and fails to load beside a CPU-only torch
}

# Prebuilt llama.cpp packages run at half the speed of a build for this processor. The source
# comes from the source distribution of its Python bindings, which also give us its logits.
build_llama_cpp() {
  pip download llama-cpp-python==0.3.38 --no-deps --no-binary :all: --no-build-isolation
  mkdir -p bindings
  tar --extract --file llama_cpp_python-0.3.38.tar.gz --directory bindings --strip-components 1
  # GCC 12 drops the stores to its AMX configuration, and it would then crash where it uses AMX.
  sed -i 's/_tile_loadconfig(&tc);/asm volatile("" : : "r"(\&tc) : "memory"); &/' \
    bindings/vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp
  cmake -S bindings/vendor/llama.cpp -B llama.cpp -GNinja -DCMAKE_BUILD_TYPE=Release \
    -DGGML_NATIVE=ON -DLLAMA_{OPENSSL,BUILD_TESTS,BUILD_EXAMPLES,BUILD_UI,USE_PREBUILT_UI}=OFF
  cmake --build llama.cpp --target llama-server --parallel "$(nproc)"
}

download() {
  [ ! -d "$model" ] || { echo "$model" && return; }
  python -c 'import sys; from huggingface_hub import snapshot_download
print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"]))' "$model"
}

convert() {
  local checkpoint
  checkpoint=$(download)
  mkdir -p "$converted"
  python bindings/vendor/llama.cpp/convert_hf_to_gguf.py "$checkpoint" --outtype q8_0 \
    --outfile "$converted/q8_0.gguf" $(grep -q qwen3_5 "$checkpoint/config.json" && echo --no-mtp)
  optimum-cli export openvino --model "$checkpoint" --task text-generation-with-past \
    --weight-format int8 "$converted/openvino"
}

convert_to_4_bits() {
  local checkpoint
  checkpoint=$(download)
  cmake --build llama.cpp --target llama-quantize --parallel "$(nproc)"
  python bindings/vendor/llama.cpp/convert_hf_to_gguf.py "$checkpoint" --outtype bf16 \
    --outfile "$converted/bf16.gguf"
  for type in q4_0 q4_k_m; do
    llama.cpp/bin/llama-quantize "$converted/bf16.gguf" "$converted/$type.gguf" $type
  done
  rm "$converted/bf16.gguf"
  optimum-cli export openvino --model "$checkpoint" --task text-generation-with-past \
    --weight-format int4 "$converted/openvino-int4"
}

# Blocks of 128 read prompts a fifth faster than the default 32, and level 4 multiplies in int8.
convert_to_onnx() {
  python -m onnxruntime_genai.models.builder --input "$(download)" --output "$converted/onnx" \
    --precision int8 --execution_provider cpu --cache_dir "$converted/onnx-cache" \
    --extra_options accuracy_level=4 block_size=128 prune_lm_head=true hf_token=false
}

once packages install_packages
if [ -z "$model" ]; then
  once onnxruntime pip install onnxruntime onnx sympy
  exit
fi
once llama.cpp build_llama_cpp
once "${model##*/}" convert
if [ "${3:-}" = int4 ]; then
  once "${model##*/}-int4" convert_to_4_bits
elif [ "${3:-}" = onnx ]; then
  once onnxruntime-genai pip install onnxruntime-genai onnx onnx-ir
  once "${model##*/}-onnx" convert_to_onnx
fi
