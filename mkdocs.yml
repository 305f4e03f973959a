site_name: pcdyn
site_description: Differentiable predictive-coding dynamics
exclude_docs: "*.py"
hooks: [docs/hooks.py]
watch: [pcdyn, examples]

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/mass.md
      - tutorials/recording.md
      - tutorials/evoked.md
      - tutorials/rivals.md
      - tutorials/deleting-spikes.md
      - tutorials/training.md
      - tutorials/own-parts.md
      - coming-from.md
  - Gallery: gallery.md
  - Guides:
      - Rate models: [hierarchies.md, dynamics.md, systems.md, generalised.md, learning.md, solvers.md, explorer.md]
      - Spiking models: [circuits.md, beyond-spikes.md, event-cameras.md]
      - Data: [fitting.md, cells.md, selection.md, posteriors.md, spontaneous.md, inertia.md, evoked.md, calibration.md, files.md]
      - Research: [gradients.md, extending.md, studies.md, results.md]
  - Look up:
      - equations.md
      - limits.md
      - performance.md
      - architecture.md
      - sources.md
  - API: reference.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  palette: {primary: blue grey, accent: deep orange}
  icon: {logo: material/chart-bell-curve-cumulative}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow

extra_css: [style.css]
extra:
  # The offline plugin fetches a script from a CDN unless one has "iframe-worker" in its name.
  polyfills: [assets/instead-of-iframe-worker.js]

markdown_extensions:
  - md_in_html
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format
            kwds: {mode: generic}
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - offline
  - search:
      separator: '[\s\-,:!=\[\]()"/._]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py:AsAtRunTime]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
