"""The classes and settings that a Keras config may hold. Anything else is refused."""

from typing import Any

from jaxrnn.interop.keras._sources import Entry, Source

MODELS = "Sequential", "Functional", "Model"
CELLS = "LSTM", "GRU", "SimpleRNN"
MERGES = "Add", "Multiply", "Subtract", "Maximum", "Minimum", "Concatenate"
ACTIVATIONS = "Activation", "ReLU", "LeakyReLU", "ELU", "Softmax"

_CELL = "units activation recurrent_activation use_bias dropout recurrent_dropout reset_after"
_LOOP = "return_sequences return_state go_backwards stateful zero_output_for_mask"
# The settings that the converter reads.
_READ = {
    **dict.fromkeys(MODELS, "layers input_layers output_layers"),
    **dict.fromkeys(CELLS, f"{_CELL} {_LOOP}"),
    **dict.fromkeys((f"{kind}Cell" for kind in CELLS), _CELL),
    **dict.fromkeys((*MERGES, "Average", "Identity", "InputLayer"), ""),
    **dict.fromkeys(("Concatenate", "Softmax"), "axis"),
    **dict.fromkeys(("Dropout", "SpatialDropout1D"), "rate noise_shape"),
    **dict.fromkeys(("LayerNormalization", "BatchNormalization"), "axis epsilon center scale"),
    **dict.fromkeys(("MaxPooling1D", "AveragePooling1D"), "pool_size strides padding"),
    **dict.fromkeys(("GlobalMaxPooling1D", "GlobalAveragePooling1D"), ""),
    **dict.fromkeys(("ReLU", "LeakyReLU", "ELU"), "alpha negative_slope max_value threshold"),
    "Activation": "activation",
    "ActivityRegularization": "l1 l2",
    "Bidirectional": "layer backward_layer merge_mode",
    "Conv1D": "filters kernel_size strides padding dilation_rate groups activation use_bias",
    "Dense": "units activation use_bias",
    "Dot": "axes normalize",
    "Embedding": "input_dim output_dim mask_zero",
    "Masking": "mask_value",
    "RMSNormalization": "axis epsilon",
    "RNN": f"cell {_LOOP}",
    "RepeatVector": "n",
    "StackedRNNCells": "cells",
    "TFOpLambda": "function",
    "TimeDistributed": "layer",
}
# Those that cannot change a result at inference.
_IGNORED = """name trainable dtype dynamic seed unroll implementation unit_forget_bias momentum
synchronized virtual_batch_size renorm_clipping renorm_momentum input_length batch_shape
batch_input_shape build_input_shape input_shape sparse ragged optional enable_caching_device"""
_IGNORED_ENDINGS = "_initializer", "_regularizer", "_constraint"
# Those that are understood only at these values.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("time_major", "keepdims", "rms_scaling", "renorm"), False),
    **dict.fromkeys(("lora_rank", "lora_alpha", "quantization_config"), None),
    "data_format": "channels_last",
    "num_constants": 0,
}
_POLICIES = "DTypePolicy", "FloatDTypePolicy", "Policy"


def name_of(entry: Entry) -> str:
    return f"{entry['class_name']} {entry['config'].get('name')!r}"


def is_operation(entry: Entry) -> bool:
    """Whether it is a function of tensors, such as that of `a + b`, and not a layer."""
    return ".ops" in str(entry.get("module")) or entry["class_name"] == "TFOpLambda"


def check_is_understood(entry: Entry, source: Source) -> None:
    kind, config = entry["class_name"], entry["config"]
    module = entry.get("module", None if source.names_modules else "keras")
    if str(module).partition(".")[0] not in ("keras", "tf_keras"):
        raise ValueError(f"{name_of(entry)} is a custom class, which cannot be converted")
    if kind not in ((*MERGES, "TFOpLambda") if is_operation(entry) else _READ):
        what = "operation" if is_operation(entry) else "layer"
        raise ValueError(f"{name_of(entry)} is an unsupported {what}")
    if isinstance(dtype := config.get("dtype"), dict):
        if dtype["class_name"] not in _POLICIES:
            raise ValueError(f"{name_of(entry)} is quantized, which is not supported")
        dtype = dtype["config"]["name"]
    if "float" not in (dtype or "float") and kind not in ("InputLayer", *MODELS):
        raise ValueError(f"{name_of(entry)} has dtype={dtype!r}, which is not supported")
    allowed = f"{_READ[kind]} {_IGNORED}".split()
    for key, value in config.items():
        is_default = key in _DEFAULTS and value == _DEFAULTS[key]
        if not (key in allowed or key.endswith(_IGNORED_ENDINGS) or is_default):
            raise ValueError(f"{name_of(entry)} has {key}={value!r}, which is not supported")
