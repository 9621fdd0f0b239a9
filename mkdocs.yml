site_name: brainscale
site_dir: build/manual
use_directory_urls: false # so that the pages open from a folder
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
theme:
  name: readthedocs
  highlightjs: false # which would be loaded from another site
extra_css: [site.css]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - index.md
  - choosing.md
  - Tutorials: [tutorial.md, tutorial-study.md, tutorial-cluster.md]
  - Data: [starting.md, data.md, stores.md]
  - Training: [training.md, heads.md, scores.md, tuning.md, maps.md, sharing.md, python.md]
  - At scale: [sizing.md, clusters.md, resuming.md, gpu.md]
  - Look-up: [reference.md, python-reference.md, glossary.md, models.md, formats.md, benchmarks.md]
  - development.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false}
            extensions: [docs/hooks.py]
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
