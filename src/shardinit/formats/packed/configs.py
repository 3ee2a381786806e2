"""What a `quantization_config` says about the weights beside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardinit.errors import CheckpointError

CONFIG_FILES = ("hf_quant_config.json",)  # beside config.json

COMPRESSED_TENSORS, MODELOPT, MXFP4 = "compressed-tensors", "modelopt", "mxfp4"
FBGEMM = "fbgemm_fp8"
FLOAT8_METHODS = ("fp8", "mxfp8", FBGEMM)
DEQUANTISE = "Dequantise the checkpoint with the tool that wrote it."

_DECODED_METHODS = (*FLOAT8_METHODS, MXFP4, COMPRESSED_TENSORS, MODELOPT)
_COMPRESSED_FORMATS = (
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4"),
    "MIXED_PRECISION",
)
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")  # the others run in each forward pass


@dataclass(frozen=True)
class Scheme:
    """How some of the weights were quantised."""

    block: tuple[int | None, int | None]  # rows and columns that share a scale, where stated
    integer_bits: int | None = None
    has_zero_points: bool = False


@dataclass(frozen=True)
class Quantisation:
    """A checkpoint's `quantization_config`."""

    settings: Mapping[str, Any]

    @property
    def method(self) -> str:
        if method := self.settings.get("quant_method"):
            return str(getattr(method, "value", method)).lower()
        if "quant_algo" in self.settings:
            return MODELOPT
        is_bitsandbytes = any(key.startswith("load_in_") for key in self.settings)
        return "bitsandbytes" if is_bitsandbytes else "a method that its config does not name"

    @property
    def is_decoded(self) -> bool:
        """Whether the table of formats knows the method."""
        return self.method in _DECODED_METHODS

    @property
    def has_plain_weights(self) -> bool:
        """Whether scales were only calibrated, and the weights beside them are not yet rounded."""
        status = self.settings.get("quantization_status", "compressed")
        is_dense = self.settings.get("format") == "dense" or status != "compressed"
        return self.method == COMPRESSED_TENSORS and is_dense

    @property
    def schemes(self) -> frozenset[Scheme]:
        if block := self.settings.get("weight_block_size"):
            return frozenset([Scheme((int(block[0]), int(block[-1])))])
        return frozenset(_scheme(each["weights"]) for each in self._groups if each.get("weights"))

    def check(self) -> None:
        """Raise if the settings make no sense, or state a variant that we do not decode."""
        try:
            variants, _ = self._unknown_variants(), self.schemes
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"Cannot read the quantization_config of {self.method} ({error!r}). Copy "
                "config.json again from where the weights came from."
            ) from error
        if variants:
            raise CheckpointError(
                f"The weights are quantised with {self.method}, as {variants[0]}, which shardinit "
                f"does not decode. {DEQUANTISE}"
            )

    @property
    def _groups(self) -> list[Mapping[str, Any]]:
        groups = (self.settings.get("config_groups") or {}).values()
        return [group for group in groups if isinstance(group, Mapping)]  # else a preset's targets

    def _unknown_variants(self) -> list[str]:
        if self.method == MODELOPT:
            layers = [self.settings, *(self.settings.get("quantized_layers") or {}).values()]
            used = (each.get("quant_algo") for each in layers)
            return [name for name in used if name and name.upper() not in _MODELOPT_ALGORITHMS]
        if self.method != COMPRESSED_TENSORS:
            return []
        sparsity = self.settings.get("sparsity_config") or {}
        formats = (each.get("format") for each in (self.settings, sparsity, *self._groups))
        transforms = (self.settings.get("transform_config") or {}).get("config_groups") or {}
        return [name for name in formats if name and name not in _COMPRESSED_FORMATS] + [
            f"weights that need the transform {name!r} in each forward pass"
            for name, transform in transforms.items()
            if any(at.get("location") not in _FOLDED_TRANSFORMS for at in transform["apply"])
        ]


def _scheme(weights: Mapping[str, Any]) -> Scheme:
    group = int(weights.get("group_size") or 0)
    block = weights.get("block_structure") or (None, group if group > 0 else None)
    sizes = block.split("x") if isinstance(block, str) else block
    rows, columns = (None if size is None else int(size) for size in sizes)
    bits = int(weights.get("num_bits", 8)) if weights.get("type", "int") == "int" else None
    return Scheme((rows, columns), bits, not weights.get("symmetric", True))


def is_quantisation_entry(key: str, value: object) -> bool:
    """Return whether an entry of a config is about quantisation."""
    if key == "compression_config":  # compressed-tensors' first name for it. Others use it too.
        return isinstance(value, Mapping) and value.get("quant_method") == COMPRESSED_TENSORS
    return key == "quantization_config"


def stated_in(config: Mapping[str, Any]) -> Quantisation | None:
    """Return the quantisation that a config.json states, itself or in a part such as its text's."""
    for key, value in config.items():
        if is_quantisation_entry(key, value) and value and isinstance(value, Mapping):
            return Quantisation(value)
    parts = (part for part in config.values() if isinstance(part, Mapping))
    return next(filter(None, map(stated_in, parts)), None)


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config.json that describes the decoded weights."""
    return {
        key: without_quantisation(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not is_quantisation_entry(key, value)
    }
