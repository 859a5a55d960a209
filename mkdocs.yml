# The manual's site. `make docs` builds it into site/, and `make docs-serve` shows it in a browser.
site_name: ulysft
site_description: Exact fine-tuning on very long documents
strict: true
hooks: [doctools/site_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other servers.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

plugins:
  - search:
      separator: '[\s\-,:=()"/]+|\.(?!\d)'  # Splitting at dots lets a search for seq_len find data.seq_len.

markdown_extensions:
  - tables
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # These are GitHub's anchors.

nav:
  - Home: index.md
  - Getting started:
      - getting-started/installation.md
      - getting-started/walkthrough.md
  - Tasks:
      - guides/sft.md
      - guides/agent-traces.md
      - guides/dpo.md
      - guides/grpo.md
      - guides/online-grpo.md
      - guides/distillation.md
      - guides/reward-models.md
      - guides/classification.md
      - guides/pretraining.md
  - Guides:
      - guides/data.md
      - guides/lora.md
      - guides/experts.md
      - guides/fp8.md
      - guides/changing-the-model.md
      - guides/memory.md
      - Recipes for real sizes: repository/examples/README.md
      - guides/multiple-nodes.md
      - guides/slurm.md
      - guides/resuming.md
      - guides/evaluation.md
      - guides/needle.md
      - guides/reports.md
      - guides/generating.md
      - guides/scoring.md
      - guides/tracking.md
      - guides/exporting.md
      - guides/from-trl-and-axolotl.md
      - guides/python.md
      - guides/troubleshooting.md
  - Concepts:
      - concepts/glossary.md
      - concepts/sequence-parallelism.md
      - concepts/prefix-sharing.md
      - concepts/memory-schedule.md
      - concepts/indexed-attention.md
      - concepts/exact-gradients.md
      - concepts/other-parallelism.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/configuration.md
      - reference/python-api.md
      - reference/record-formats.md
      - reference/chat-templates.md
      - reference/data-sources.md
      - reference/token-cache.md
      - reference/remote.md
      - reference/sampling-server.md
      - reference/models.md
      - reference/kernels.md
      - reference/planner.md
      - reference/step-counts.md
      - reference/doctor.md
      - reference/failures.md
      - reference/exports.md
      - reference/on-disk-formats.md
  - Project:
      - benchmarks.md
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md
