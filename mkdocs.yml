site_name: shardinit
site_description: Start, save and resume PyTorch models that are too big for one device.
site_dir: build/site
strict: true
use_directory_urls: false

theme:
  name: material
  font: false # the site asks no other host for anything
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"`/]+' # so that "materialize" finds shardinit.materialize
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_", "^_fully_shard$", "^_init_weights$"]

nav:
  - Overview: index.md
  - install.md
  - tutorial.md
  - Guides:
      - guides/training-loop.md
      - guides/transformers.md
      - guides/peft.md
      - guides/quantised.md
      - guides/saving.md
      - guides/resuming.md
      - guides/surgery.md
      - guides/live-weights.md
      - guides/several-nodes.md
      - guides/distributed-config.md
      - guides/torchrec.md
      - guides/trainer.md
      - guides/preference-tuning.md
      - guides/accelerate.md
      - guides/fabric.md
      - guides/ddp-fsdp1.md
      - guides/deepspeed.md
      - guides/torchtitan.md
      - guides/megatron.md
      - guides/mindspeed.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/errors.md
      - reference/glossary.md
      - reference/recording.md
      - reference/sharding.md
      - reference/materialize.md
      - reference/loading.md
      - reference/formats.md
      - reference/saving.md
      - reference/resuming.md
      - reference/initialisers.md
      - reference/checks.md
      - reference/torchrec.md
      - reference/mindspeed.md
      - reference/backends.md
      - reference/stream.md
      - reference/fingerprint.md
      - reference/steps.md
      - reference/zoo.md
  - performance.md
  - architecture.md
