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
  - Tutorials: [tutorial.md, tutorial-study.md]
  - recipes.md
  - Guides: [data.md, public-data.md, training.md, scores.md, applying.md, python.md]
  - At scale: [sizing.md, clusters.md, resuming.md, gpu.md]
  - Look-up: [reference.md, python-reference.md, models.md, benchmarks.md, formats.md, glossary.md]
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
