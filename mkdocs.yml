site_name: drm-gllvm
site_description: Distributional regression and multivariate latent-variable models
use_directory_urls: false # so that site/index.html opens without a server
exclude_docs: |
  builder/
  __pycache__/

theme:
  name: material
  font: false # the site fetches nothing
  palette: { primary: blue grey }
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]
extra: { generator: false }
extra_css: [style.css]

validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
hooks: [docs/builder/pages.py]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/builder/reference.py]
            docstring_style: null
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            line_length: 100

nav:
  - Begin:
      - index.md
      - questions.md
      - from-r.md
  - Three analyses:
      - repeated-measures.md
      - meta-analysis.md
      - community.md
  - Models:
      - formulas.md
      - data.md
      - families.md
      - sources.md
      - gllvm.md
      - priors.md
  - Fitting:
      - fitting.md
      - bayes.md
  - Reporting:
      - results.md
      - intervals.md
      - prediction.md
      - plots.md
      - saved-fits.md
  - Background:
      - speed.md
      - limitations.md
      - limits.md
      - mathematics.md
      - architecture.md
      - extending.md
  - reference.md
