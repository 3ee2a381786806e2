"""The names of torchao that we patch."""

from shardinit.internals import Table

TABLE = Table("torchao", known="0.18")
_NF4 = "quantization.quantize_.workflows.nf4.nf4_tensor"
_WHOLE = "Its ops would read the whole weight on each rank."

NF4_SCALES = TABLE.add(f"{_NF4}:get_block_absmax", _WHOLE, since="0.18")
NF4_CODES = TABLE.add(f"{_NF4}:NF4Tensor.convert_to_norm_float_weight", _WHOLE, since="0.18")
