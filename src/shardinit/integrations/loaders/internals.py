"""The names that we patch in the libraries which all loaders share: safetensors and the hub's."""

from shardinit.internals import Table

SAFETENSORS = Table("safetensors", known="0.8")
LOAD_FILE = SAFETENSORS.add("torch:load_file", "It would read a whole file on every rank.")
STORAGE_ADDRESS = SAFETENSORS.add(
    "torch:storage_ptr", "load_model finds ties by this address, which is 0 on the meta device."
)

HUB = Table("huggingface_hub", known="1.3 to 2.8")
DOWNLOAD = HUB.add(
    "file_download:hf_hub_download", "Loaders take its failure for a file that is absent."
)
SNAPSHOT = HUB.add("_snapshot_download:snapshot_download", "One 503 among many files would end it.")
MODEL_INFO = HUB.add("hf_api:HfApi.model_info", "Every rank would ask for the revision.")
LIST_TREE = HUB.add("hf_api:HfApi.list_repo_tree", "Every rank would ask for the list of files.")
KNOWN_AS_ABSENT = HUB.add(":_CACHED_NO_EXIST", "It marks the files that the hub does not have.")
