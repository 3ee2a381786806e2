"""The names of megatron-core that we patch, or use although they are private."""

from shardinit.internals import Table

TABLE = Table("megatron.core", known="0.16 and 0.21")
_LAYERS = "tensor_parallel.layers"
_DRAWS = "It draws a weight that is split between the ranks."
_WRAPS = "It holds the model as its `module`."

COLUMN_INIT = TABLE.add(f"{_LAYERS}:ColumnParallelLinear.__init__", _DRAWS)
ROW_INIT = TABLE.add(f"{_LAYERS}:RowParallelLinear.__init__", _DRAWS)
EMBEDDING_INIT = TABLE.add(f"{_LAYERS}:VocabParallelEmbedding.__init__", _DRAWS)
FORK = TABLE.add(
    "tensor_parallel.random:CudaRNGStatesTracker.fork", "It gives each rank a seed of its own."
)
TIE_EMBEDDINGS = TABLE.add(
    "models.common.language_module.language_module:"
    "LanguageModule.setup_embeddings_and_output_layer",
    "It sends the embedding's values to the last pipeline stage.",
)
DATA_PARALLEL = TABLE.add("distributed.data_parallel_base:_BaseDataParallel", _WRAPS)
HALF_PRECISION = TABLE.add("transformer.module:Float16Module", _WRAPS)
