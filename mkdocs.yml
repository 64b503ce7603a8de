site_name: jaxrnn
site_description: Fast, functional recurrent networks for JAX
use_directory_urls: false
exclude_docs: theme/*.py
hooks: [docs/theme/equations.py, docs/theme/layers.py]
extra_css: [theme/extra.css]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - The rules: rules.md
  - Recipes:
      - Classify sequences: recipes/classify.md
      - Batch a data set: recipes/batches.md
      - Forecast a series: recipes/forecast.md
      - Decode with attention: recipes/attention.md
      - Speech, with CTC: recipes/speech.md
      - Learn online: recipes/online.md
      - A recurrent policy: recipes/policy.md
      - A new cell, as an ensemble: recipes/ensemble.md
      - bfloat16, and resuming: recipes/bfloat16.md
      - Serve a model: recipes/serve.md
      - Inside Flax and Equinox: recipes/flax-and-equinox.md
      - Longer examples: examples.md
  - Guides:
      - layers.md
      - Choosing options: options.md
      - choosing-a-cell.md
      - matrix-memories.md
      - writing-a-cell.md
      - graphs.md
      - generating.md
      - analysis.md
      - saving.md
      - inference.md
      - accelerators.md
      - distributed.md
      - compiling.md
      - kernel.md
      - performance.md
      - gradients.md
  - Other libraries:
      - Moving your code: moving.md
      - Converting weights: converters.md
      - TensorFlow.js and libnd4j: upstream.md
      - mlcompute.md
  - Reference:
      - api/running.md
      - api/layers.md
      - api/jobs.md
      - api/extending.md
      - api/graphs.md
      - api/tools.md
      - api/interop.md
      - api/upstream.md
      - file-format.md
  - contributing.md
